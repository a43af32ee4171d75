-- name: get_last_activity
-- When the gateway last saw one of an agent's tasks change, leaving out those of one owner.
SELECT max(updated_at) FROM moot_forwarded
WHERE updated_at > :since AND agent = :agent AND owner <> :owner
