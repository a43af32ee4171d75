import { get, path, remove } from "../lib/api.js";
import { confirmation } from "../lib/confirmation.js";
import { h } from "../lib/dom.js";
import { session } from "../lib/session.js";
import { watch } from "../lib/watch.js";
import { button, empty, heading, notice, table, when } from "../lib/widgets.js";

const KEPT = "Moot has forgotten the grant, but its issuer did not confirm. Revoke it there too.";

export function grantsPage({ signal }) {
  const { everyone, closed, name } = session.me;
  const title = heading("Grants", `Where agents may act as ${everyone ? "their users" : "you"}.`);
  if (!closed && name === "anonymous")
    return [title, empty("grants", "Grants belong to users", "Sign in to see yours.")];

  function revoke({ id, user, agent, server }) {
    confirmation("Revoke this grant?", async () => ({
      label: "Revoke",
      content: h("p", `${agent || "The agent"} will have to ask ${user} again to act at ${server}.`),
      async perform() {
        const { at_issuer: atIssuer } = await remove(path`grants/${id}`);
        view.reload();
        return atIssuer ? null : notice("warn", KEPT);
      },
    }));
  }

  const row = (grant) => [
    ...(everyone ? [grant.user] : []),
    grant.agent || "An agent",
    grant.server,
    grant.scopes.join(" "),
    [when(grant.granted), grant.expired && h("span.muted", " (expired)")],
    button("Revoke", "", () => revoke(grant), "small"),
  ];
  const columns = [...(everyone ? ["User"] : []), "Agent", "Server", "Scopes", "Granted", "Action"];
  const view = watch({
    load: (signal) => get("grants", { all: everyone }, signal),
    draw: (grants) =>
      grants.length
        ? table(columns, grants.map(row))
        : empty("grants", "No grants", "A task asks for one when a tool has to act as its user."),
    period: 5000,
    signal,
  });
  return [title, view];
}
