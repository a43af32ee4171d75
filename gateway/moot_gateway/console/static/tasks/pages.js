// The pages of the list of tasks. The list is in order of change, so a task that changes would jump
// to the first page. A later page therefore keeps the rows that it was opened with.

import { get } from "../lib/api.js";

const SIZE = 25;
const isSame = (task) => (other) => other.id === task.id && other.agent === task.agent;

/**
 * Loads a page. `place` is nothing for the first. Otherwise it has the page's `token`, and is given
 * its `rows` and `next` token the first time.
 */
export async function loadPage(filters, place, signal) {
  const list = (query) => get("console/api/tasks", query, signal);
  const page = await list({ ...filters, page: place?.token, limit: SIZE });
  if (!place) return page;
  place.rows ??= page.tasks.map(({ id, agent }) => ({ id, agent }));
  place.next ??= page.next;
  const current = async (row) =>
    page.tasks.find(isSame(row)) ?? (await list(row)).tasks.find(isSame(row));
  const tasks = (await Promise.all(place.rows.map(current))).filter(Boolean);
  return { ...page, tasks, next: place.next };
}
