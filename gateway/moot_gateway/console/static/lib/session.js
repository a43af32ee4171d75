// The token lives in this tab's sessionStorage and in no cookie, so no other site can spend it.
// A new tab asks those already open for it.

const KEY = `moot-token ${import.meta.url}`; // Two gateways may share an origin.
const tabs = new BroadcastChannel(KEY);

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
  me: null,

  use(token) {
    this.token = stored("sessionStorage", KEY, token);
  },

  signOut() {
    tabs.postMessage({ signOut: true });
    forget();
  },

  async borrow() {
    tabs.postMessage({ wanted: true });
    await new Promise((done) => {
      tabs.addEventListener("message", ({ data }) => data.token && done());
      setTimeout(done, 200);
    });
  },
};

function forget() {
  session.use("");
  location.reload(); // Nothing that was shown stays in memory.
}

tabs.addEventListener("message", ({ data }) => {
  if (data.wanted && session.token) tabs.postMessage({ token: session.token });
  else if (data.token && !session.token && !session.me) session.use(data.token);
  else if (data.signOut && session.token) forget();
});
