// Signing in at an outside issuer. The flow's secrets and the refresh token stay in this tab.

import { GATEWAY, get, post } from "./api.js";
import { session, stored } from "./session.js";

const FLOW = `moot-flow ${import.meta.url}`;
const EARLY = 60;

/** Leaves for the issuer's pages, and so never ends. */
export async function leaveFor({ name, resource }) {
  const home = new URL("console", resource);
  // The issuer sends the browser back to the public address, whose storage is not this one's.
  if (home.origin !== GATEWAY.origin) location.assign(home + location.hash);
  else {
    const { authorization, clientId } = await post("console/api/issuer/start", { issuer: name });
    const { url, state, verifier } = authorization;
    const flow = { issuer: name, clientId, state, verifier, hash: location.hash };
    stored("sessionStorage", FLOW, JSON.stringify(flow));
    location.assign(url);
  }
  await new Promise(() => {});
}

export const issuers = () => get("auth/issuers").catch(() => []);

/** Takes up the issuer's answer, if the address has one. */
export async function comeBack() {
  const answer = Object.fromEntries(new URLSearchParams(location.search));
  if (!answer.state) return;
  const flow = JSON.parse(stored("sessionStorage", FLOW) || "{}");
  stored("sessionStorage", FLOW, "");
  history.replaceState(null, "", location.pathname + (flow.hash ?? "")); // The code stays out.
  if (answer.state !== flow.state) throw new Error("That sign-in did not begin in this tab");
  if (answer.error)
    throw new Error(`The issuer refused: ${answer.error_description ?? answer.error}`);
  await obtain(flow, { code: answer.code, iss: answer.iss, verifier: flow.verifier });
}

async function obtain({ issuer, clientId }, proof) {
  const got = await post("console/api/issuer/tokens", { issuer, clientId, ...proof });
  const due = Date.now() + 1000 * Math.max(got.expiresIn - EARLY, got.expiresIn / 2);
  const { refreshToken } = got;
  session.use(got.token, refreshToken ? { issuer, clientId, refreshToken, due } : null);
}

let renewing;

/** Renews a token that is about to expire. A refresh token may work only once, so calls share. */
export async function keepFresh() {
  const { grant } = session;
  if (!grant || Date.now() < grant.due) return;
  renewing ??= obtain(grant, { refreshToken: grant.refreshToken })
    .catch((error) => error.passing || session.use(session.token))
    .finally(() => (renewing = null));
  await renewing;
}
