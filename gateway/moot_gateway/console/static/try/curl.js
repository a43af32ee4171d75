import { GATEWAY, newId } from "../lib/api.js";
import { visible } from "../lib/json.js";
import { QUESTION } from "../lib/lifecycle.js";
import { session } from "../lib/session.js";

const LONGEST_ARGUMENT = 30_000; // characters; Linux takes 128 KiB
const TASK_ID = String.raw`sed -n 's/^{"task":{"id":"\([^"]*\)".*/\1/p'`;

export const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** The turns that lead up to a turn, from the request that it answers a question of. */
export function exchangeOf(turn, talk) {
  const turns = talk.turns.slice(0, talk.turns.indexOf(turn) + 1);
  return turns.slice(Math.max(0, turns.findLastIndex((each) => !each.isAnswer)));
}

/**
 * Commands for a POSIX shell that send the messages of `turns` again. A question takes only one
 * answer, so they open a task of their own. The token is named, never written.
 */
export function curl(turns, talk) {
  // In a conversation that has an open question, the router would take the request for its answer.
  const isFresh = turns.length > 1 || talk.waiting;
  const contextId = isFresh ? turns[0].reply && newId() : turns[0].message.contextId;
  return turns
    .map(({ message: { parts, metadata: { [QUESTION]: _, ...metadata } = {} } }, n) => {
      const message = { messageId: newId(), role: "ROLE_USER", contextId, parts };
      if (Object.keys(metadata).length) message.metadata = metadata;
      const answersTask = Boolean(turns[n - 1]?.task);
      if (n === turns.length - 1) return command(talk.address, message, answersTask);
      const sent = command(`${talk.base}message:send`, message, answersTask);
      return turns[n].task && !answersTask ? `TASK=$(${sent} |\n  ${TASK_ID})` : `${sent}; echo`;
    })
    .join("\n");
}

function command(address, message, answersTask) {
  const json = visible(JSON.stringify(message));
  const body = answersTask
    ? `'{"message":{"taskId":"'"$TASK"${quote(`",${json.slice(1)}}`)}`
    : quote(`{"message":${json}}`);
  const long = json.length > LONGEST_ARGUMENT;
  return [
    long && `printf %s ${body} |`,
    `curl -sSN ${quote(new URL(address, GATEWAY).href)}`,
    session.token && '-H "Authorization: Bearer $MOOT_TOKEN"',
    "-H 'A2A-Version: 1.0' -H 'Content-Type: application/json'",
    `--data-binary ${long ? "@-" : body}`,
  ]
    .filter(Boolean)
    .join(" \\\n  ");
}
