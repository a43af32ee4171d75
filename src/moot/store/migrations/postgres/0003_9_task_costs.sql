-- What each charge cost, in billionths, so that a trace can give the cost of one task.

ALTER TABLE moot_charges ADD COLUMN cost BIGINT NOT NULL DEFAULT 0;
