-- The same column as on PostgreSQL, whose migration explains it.

ALTER TABLE moot_charges ADD COLUMN cost INTEGER NOT NULL DEFAULT 0;
