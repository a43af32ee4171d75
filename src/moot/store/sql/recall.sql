-- name: get_owed_messages
SELECT body, error, due_at IS NULL FROM moot_outbox WHERE task_id = :task_id AND kind = 'message'

-- name: get_record_keys
SELECT key FROM moot_records WHERE task_id = :id

-- name: get_record
SELECT body FROM moot_records WHERE task_id = :id AND key = :key
