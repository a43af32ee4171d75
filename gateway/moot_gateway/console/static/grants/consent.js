// A link that asks for a user's OAuth grant, and the return from the issuer's pages.

import { get, newId, path, post } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { remember, to } from "../lib/routes.js";
import { session, stored } from "../lib/session.js";
import { loading } from "../lib/watch.js";
import { button, empty, heading, linkButton, notice } from "../lib/widgets.js";

// Only the tab that began a consent has this, so no other browser can finish it.
const BEGUN = `moot-consent ${import.meta.url}`;

export function consentPage({ id, query }) {
  const body = h(".stack", loading());

  async function show(work) {
    try {
      fill(body, draw(await work));
    } catch (error) {
      const who = `You are signed in as ${session.me.name}.`;
      const again = error.passing && [h("br"), button("Try again", "", () => show(look()))];
      const said = empty("warning", "Nothing was granted", `${error.message}. ${who}`, again);
      fill(body, h("", { role: "alert" }, said));
    }
  }

  const look = () => get(path`grants/consents/${id}`);

  async function start() {
    const begun = { id, session: newId() };
    stored("sessionStorage", BEGUN, JSON.stringify(begun));
    const started = await post(path`grants/consents/${id}/start`, { session: begun.session });
    if (/^https?:\/\//i.test(started.url)) location.assign(started.url);
    return started;
  }

  async function finish() {
    const begun = JSON.parse(stored("sessionStorage", BEGUN) || "null");
    remember(begun ? to.consent(begun.id) : to.grants()); // The code stays out of the history.
    if (!begun) throw new Error("This consent was not begun in this tab");
    id = begun.id;
    const answer = { session: begun.session, issuer: query.issuer, query: query.query };
    return post(path`grants/consents/${id}/finish`, answer);
  }

  function draw({ agent, server, state, reason, url }) {
    const who = agent ? ["The agent ", h("strong", agent)] : "An agent";
    const grants = linkButton("See your grants", "grants", to.grants());
    if (url) return loading();
    if (state === "granted") {
      const said = [who, ` may act as you at ${server}. Your task goes on, and you can close this tab.`];
      return empty("check", "Consent given", said, h("br"), grants);
    }
    if (state === "refused") return notice("bad", reason);
    if (state === "expired") return notice("bad", "This link has expired. Send the task again.");
    return h(
      ".stack",
      h("p", who, " asks to act as you, ", h("strong", session.me.name), ", at ", h("strong", server), "."),
      h("p.muted", "It may then do so in any of your tasks, until you revoke the grant."),
      h(
        ".row",
        button("Continue", "check", () => show(start()), "primary"),
        button("Decline", "close", () => show(post(path`grants/consents/${id}/decline`))),
      ),
    );
  }

  show(id ? look() : finish());
  return [heading("Consent", "A task needs your own access to another service."), body];
}
