-- name: count_task
INSERT INTO moot_usage (agent, user_name, day, model{shard}, tasks, delegated, tokens, cost)
VALUES (:agent, :user, :day, ''{own_shard}, :tasks, :delegated, 0, 0)
{add_usage}

-- name: add_charge
INSERT INTO moot_usage (agent, user_name, day, model{shard}, tasks, delegated, tokens, cost)
VALUES (:agent, :user, :day, :model{own_shard}, 0, 0, :tokens, :cost)
{add_usage}

-- name: note_charge
INSERT INTO moot_charges (task_id, key, cost)
SELECT id, :key, :cost FROM moot_tasks WHERE id = :id AND (:if_ended = 0 OR state IN {ended})
ON CONFLICT DO NOTHING

-- name: sum_charges
SELECT CAST(coalesce(sum(cost), 0) AS BIGINT) FROM moot_charges WHERE task_id = :id

-- name: get_charge_keys
SELECT key FROM moot_charges WHERE task_id = :id

-- name: list_usage
SELECT user_name, agent, model, day, CAST(sum(delegated) AS BIGINT), {totals} FROM moot_usage
WHERE agent = :agent AND day >= :since AND day <= :until
GROUP BY user_name, agent, model, day

-- name: list_usage_of_user
SELECT user_name, agent, model, day, CAST(sum(delegated) AS BIGINT), {totals} FROM moot_usage
WHERE agent = :agent AND user_name = :user AND day >= :since AND day <= :until
GROUP BY user_name, agent, model, day

-- name: sum_usage
SELECT user_name, {totals} FROM moot_usage WHERE agent = :agent AND day >= :since GROUP BY user_name

-- name: sum_usage_of_users
SELECT user_name, {totals} FROM moot_usage
WHERE agent = :agent AND user_name IN ({ids}) AND day >= :since GROUP BY user_name

-- name: lock_usage
UPDATE moot_usage SET tasks = tasks WHERE agent = :agent AND user_name = :old

-- name: copy_usage
INSERT INTO moot_usage (agent, user_name, day, model{shard}, tasks, delegated, tokens, cost)
SELECT agent, :new, day, model{shard}, tasks, delegated, tokens, cost FROM moot_usage
WHERE agent = :agent AND user_name = :old
{add_usage}

-- name: delete_usage
DELETE FROM moot_usage WHERE agent = :agent AND user_name = :old

-- name: put_quota_report
-- Totals only grow, so a report that arrives late changes nothing.
INSERT INTO moot_quota_reports AS known (counter, source, day, tasks, tokens, cost)
VALUES (:counter, :source, :day, :tasks, :tokens, :cost)
ON CONFLICT (counter, source) DO UPDATE SET
    tasks = CASE WHEN excluded.tasks > known.tasks THEN excluded.tasks ELSE known.tasks END,
    tokens = CASE WHEN excluded.tokens > known.tokens THEN excluded.tokens ELSE known.tokens END,
    cost = CASE WHEN excluded.cost > known.cost THEN excluded.cost ELSE known.cost END
WHERE excluded.tasks > known.tasks OR excluded.tokens > known.tokens OR excluded.cost > known.cost

-- name: lower_quota_report
UPDATE moot_quota_reports SET tasks = :tasks, tokens = :tokens, cost = :cost
WHERE counter = :counter AND source = :source

-- name: sum_quota_reports
SELECT counter, {totals} FROM moot_quota_reports
WHERE counter IN ({ids}) AND source <> :source GROUP BY counter

-- name: expire_quota_reports
DELETE FROM moot_quota_reports WHERE day < :before
