-- A row with a path, at a negative position, is no unit but a file that some units name.
ALTER TABLE sheet_rows ADD COLUMN path BLOB;
CREATE INDEX sheet_rows_by_path ON sheet_rows (sheet_id, path) WHERE path IS NOT NULL;
