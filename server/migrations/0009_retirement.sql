-- A retired user, cluster or project keeps its name and its history, and can do nothing more.
ALTER TABLE accounts ADD COLUMN retired BIGINT NOT NULL DEFAULT 0;
ALTER TABLE projects ADD COLUMN retired BIGINT NOT NULL DEFAULT 0;

-- Otherwise they would work again when their user is enabled.
DELETE FROM tokens WHERE purpose <> 'api' AND account_id IN (SELECT id FROM accounts WHERE disabled = 1);
