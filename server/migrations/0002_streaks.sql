-- A worker's failures since it last got anywhere. Null if there are none.
ALTER TABLE workers ADD COLUMN streak TEXT;
-- A copy of part of that, for queries.
ALTER TABLE workers ADD COLUMN failing BIGINT NOT NULL DEFAULT 0;
-- When it last asked, no unit waited for its cluster.
ALTER TABLE workers ADD COLUMN unneeded BIGINT NOT NULL DEFAULT 0;
-- When it last asked, it had free cores and got nothing.
ALTER TABLE workers ADD COLUMN has_room BIGINT NOT NULL DEFAULT 0;
