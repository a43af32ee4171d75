// The token lives in this tab's sessionStorage and in no cookie, so no other site can spend it.
// A new tab is told who is signed in at the others, and gets a token only when its user picks one.

const KEY = `moot-token ${import.meta.url}`; // Two gateways may share an origin.
const GRANT = `moot-grant ${import.meta.url}`;
const tabs = new BroadcastChannel(KEY);
const TAB = Math.random();

/** Browsers that block storage throw at the very mention of it. */
export function stored(area, key, value) {
  try {
    if (value !== undefined) window[area].setItem(key, value);
    return window[area].getItem(key) ?? "";
  } catch {
    return value ?? "";
  }
}

export const session = {
  token: stored("sessionStorage", KEY),
  grant: JSON.parse(stored("sessionStorage", GRANT) || "null"), // what renews an issuer's token
  me: null,

  use(token, grant = null) {
    this.token = stored("sessionStorage", KEY, token);
    this.grant = grant;
    stored("sessionStorage", GRANT, grant ? JSON.stringify(grant) : "");
  },

  signOut() {
    tabs.postMessage({ signOut: true });
    forget();
  },

  /** The users of the other tabs, each with its `name`, whether it sees `everyone`, and `tab`. */
  async others() {
    const offers = await answers({ wanted: "offer" }, "offer");
    return [...new Map(offers.map((each) => [`${each.everyone} ${each.name}`, each])).values()];
  },

  /** A duplicated tab has a copy of the refresh token, and a second use may end both sign-ins. */
  async dropCopiedGrant() {
    const due = this.grant?.due;
    if (due && (await answers({ wanted: "owner", due }, "owner")).length) this.use(this.token);
  },

  /** That tab's token, or nothing if it has been closed. */
  async borrow({ tab }) {
    return (await answers({ wanted: "token", tab }, "token", 1))[0];
  },
};

/** Asks the other tabs, and gives what they say under `key` in time, or the first `most` of it. */
function answers(question, key, most = Infinity) {
  const [heard, over] = [[], new AbortController()];
  return new Promise((done) => {
    const hear = ({ data }) =>
      data.to === TAB && data[key] && heard.push(data[key]) >= most && done(heard);
    tabs.addEventListener("message", hear, { signal: over.signal });
    tabs.postMessage({ ...question, from: TAB });
    setTimeout(done, most === Infinity ? 200 : 2000, heard);
  }).finally(() => over.abort());
}

/** The request outlives the page, so signing out does not wait for the issuer. */
function revoke(grant) {
  const options = { method: "POST", headers: { "content-type": "application/json" } };
  const url = new URL("../../api/issuer/revoke", import.meta.url);
  fetch(url, { ...options, body: JSON.stringify(grant), keepalive: true }).catch(() => {});
}

function forget() {
  if (session.grant) revoke(session.grant);
  session.use("");
  location.reload(); // Nothing that was shown stays in memory.
}

tabs.addEventListener("message", ({ data }) => {
  const { token, me } = session;
  if (!token) return;
  if (data.signOut) forget();
  else if (data.wanted === "offer" && me)
    tabs.postMessage({ to: data.from, offer: { name: me.name, everyone: me.everyone, tab: TAB } });
  else if (data.wanted === "owner" && data.due === session.grant?.due)
    tabs.postMessage({ to: data.from, owner: true });
  else if (data.wanted === "token" && data.tab === TAB) tabs.postMessage({ to: data.from, token });
});
