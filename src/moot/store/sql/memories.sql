-- Where memories are named by id, `|| ''` keeps the planner off the index of the whole set, whose
-- size it cannot know.

-- name: advance_memory_set
-- It comes before each change. The statements of a change are safe to repeat.
INSERT INTO moot_memory_sets (id, agent, user_name, name, generation, version, reflected)
VALUES (:set_id, :agent, :user, :name, :generation, 1, 0)
ON CONFLICT (id) DO UPDATE SET version = moot_memory_sets.version + 1

-- name: add_memory
INSERT INTO moot_memories (set_id, id, version, body, embedder, vector)
SELECT id, :id, version, :body, :embedder, :vector FROM moot_memory_sets WHERE id = :set_id
ON CONFLICT DO NOTHING

-- name: add_derived_memory
-- If a memory that it cites has just been forgotten, it would have gone too, and so is not added.
INSERT INTO moot_memories (set_id, id, version, body, embedder, vector)
SELECT id, :id, version, :body, :embedder, :vector FROM moot_memory_sets
WHERE id = :set_id AND :cited = (
    SELECT count(*) FROM moot_memories
    WHERE set_id || '' = :set_id AND id IN ({ids}) AND forgotten_at IS NULL
)
ON CONFLICT DO NOTHING

-- name: add_memory_citations
INSERT INTO moot_memory_citations (set_id, cited_id, memory_id)
SELECT set_id, id, :id FROM moot_memories
WHERE set_id || '' = :set_id AND id IN ({ids})
ON CONFLICT DO NOTHING

-- name: forget_memory
-- Whatever was derived from it goes too, at any depth.
UPDATE moot_memories
SET version = (SELECT version FROM moot_memory_sets WHERE id = :set_id),
    forgotten_at = {now}, embedder = NULL, vector = NULL
WHERE set_id || '' = :set_id AND forgotten_at IS NULL AND id IN (
    WITH RECURSIVE derived (id) AS (
        SELECT id FROM moot_memories WHERE set_id || '' = :set_id AND id = :id
        UNION
        SELECT citation.memory_id FROM derived CROSS JOIN moot_memory_citations AS citation
        WHERE citation.set_id = :set_id AND citation.cited_id = derived.id
    )
    SELECT id FROM derived
)

-- name: set_memory_vector
UPDATE moot_memories SET embedder = :embedder, vector = :vector
WHERE set_id || '' = :set_id AND id = :id AND forgotten_at IS NULL

-- name: set_memories_reflected
UPDATE moot_memory_sets SET reflected = coalesce((
    SELECT max(version) FROM moot_memories
    WHERE set_id || '' = :set_id AND id IN ({ids}) AND forgotten_at IS NULL
), reflected)
WHERE id = :set_id

-- name: get_memory_set
SELECT generation, version, reflected FROM moot_memory_sets WHERE id = :set_id

-- name: list_memory_changes
SELECT id, version, CASE WHEN forgotten_at IS NULL THEN body END,
       CASE WHEN embedder = :embedder THEN vector END
FROM moot_memories
WHERE set_id = :set_id AND (version, id) > (:version, :id) ORDER BY version, id LIMIT :limit

-- name: get_memories
SELECT id, version, body, CASE WHEN embedder = :embedder THEN vector END FROM moot_memories
WHERE set_id || '' = :set_id AND id IN ({ids}) AND body IS NOT NULL

-- name: add_memory_reader
INSERT INTO moot_memory_readers (task_id, set_id) VALUES (:task_id, :set_id) ON CONFLICT DO NOTHING

-- name: list_memory_sets_to_wipe
SELECT DISTINCT memory.set_id FROM moot_memories AS memory
WHERE memory.forgotten_at IS NOT NULL AND memory.body IS NOT NULL
  AND :agent = (SELECT agent FROM moot_memory_sets WHERE id = memory.set_id)

-- name: list_memories_to_wipe
SELECT id FROM moot_memories
WHERE set_id = :set_id AND forgotten_at IS NOT NULL AND body IS NOT NULL
  AND forgotten_at <= {now} - :age

-- name: delete_ended_memory_readers
DELETE FROM moot_memory_readers WHERE set_id = :set_id AND EXISTS (
    SELECT 1 FROM moot_tasks
    WHERE id = moot_memory_readers.task_id AND state IN {ended} AND undo <> 1 AND worker IS NULL
)

-- name: list_memory_readers_records
SELECT record.body FROM moot_memory_readers AS reader CROSS JOIN moot_records AS record
WHERE reader.set_id = :set_id AND record.task_id = reader.task_id AND record.key LIKE :pattern

-- name: wipe_memories
UPDATE moot_memories SET body = NULL WHERE set_id || '' = :set_id AND id IN ({ids})

-- name: delete_memories
DELETE FROM moot_memories WHERE set_id || '' = :set_id AND id IN (
    SELECT id FROM moot_memories WHERE set_id = :set_id LIMIT 1000
)

-- name: delete_memory_set
DELETE FROM moot_memory_sets WHERE id = :set_id

-- name: forget_some_memories
UPDATE moot_memories
SET version = (SELECT version FROM moot_memory_sets WHERE id = :set_id),
    forgotten_at = {now}, embedder = NULL, vector = NULL
WHERE set_id || '' = :set_id AND id IN ({ids}) AND forgotten_at IS NULL

-- name: count_memories
SELECT count(*) FROM moot_memories WHERE set_id = :set_id AND forgotten_at IS NULL

-- name: delete_reflection_records
DELETE FROM moot_records WHERE task_id = :task_id
