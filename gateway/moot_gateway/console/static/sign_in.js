import { get, post } from "./lib/api.js";
import { fill, h } from "./lib/dom.js";
import { comeBack, issuers, leaveFor } from "./lib/issuer.js";
import { remember, to } from "./lib/routes.js";
import { session } from "./lib/session.js";
import { loading } from "./lib/watch.js";
import { button, code, notice } from "./lib/widgets.js";
import { brand } from "./shell.js";

const RETRY = 2000;

export const linkCode = () => location.hash.match(/^#code=(.*)/)?.[1];

/** Ends once `session.me` is known. */
export async function signIn() {
  fill(document.body, h("main.door", loading()));
  await session.dropCopiedGrant();
  const problem = await redeem();
  if (problem) return signInForm(problem);
  const needsToken = "needsToken" in document.documentElement.dataset;
  if (!session.token && (needsToken || (await session.others()).length)) return signInForm();
  try {
    session.me = await whoAmI();
  } catch (error) {
    const said = error.status !== 401 || session.token ? error.message : "";
    if (error.status === 401) session.use("");
    await signInForm(said);
  }
}

/** Waits for a gateway that is down or busy, and says so meanwhile. */
async function whoAmI() {
  while (true) {
    try {
      return await get("console/api/me");
    } catch (error) {
      if (!error.passing) throw error;
      const said = notice("warn", `${error.message}. This page keeps trying.`);
      fill(document.body, h("main.door", brand(), said));
      await new Promise((done) => setTimeout(done, RETRY));
    }
  }
}

async function redeem() {
  const found = linkCode();
  if (found !== undefined) remember(to.agents()); // The code stays out of the history.
  try {
    if (found === undefined) await comeBack();
    else session.use((await post("console/api/sign-in", { code: found })).token);
    return "";
  } catch (error) {
    return error.message;
  }
}

/** Ends once `session.me` is known. */
export function signInForm(problem) {
  const [trouble, choices] = [h("", problem && notice("bad", problem)), h(".stack.tight")];
  const atIssuers = h(".stack.tight", { hidden: true });
  const oninput = () => fill(trouble);
  const attributes = { type: "password", id: "token", autocomplete: "off", required: true };
  const input = h("input", { ...attributes, oninput });
  return new Promise((done) => {
    async function attempt(enter) {
      fill(trouble);
      try {
        await enter();
        done();
      } catch (error) {
        session.use("");
        fill(trouble, notice("bad", error.message));
        input.select();
      }
    }
    function onsubmit(event) {
      event.preventDefault();
      attempt(() => useToken(input.value.trim().replace(/^Bearer /i, "")));
    }
    const form = h(
      "form.panel.stack",
      { onsubmit },
      h("h1", "Sign in"),
      trouble,
      atIssuers,
      h("p.muted", "Where the mesh runs, this command prints a link that signs you in:"),
      code("moot console"),
      h(".field", h("label", { for: "token" }, "Or paste a token"), input),
      h("button.button.primary", "Sign in"),
      choices,
    );
    document.title = "Sign in · Moot";
    fill(document.body, h("main.door", brand(), form));
    input.focus();
    issuers().then((found) => {
      const offer = (each) =>
        button(`Sign in with ${each.name}`, "", () => attempt(() => leaveFor(each)));
      fill(atIssuers, found.map(offer));
      atIssuers.hidden = !found.length;
    });
    otherWays().then((ways) =>
      fill(
        choices,
        ways.map(([label, enter]) => button(label, "", () => attempt(enter))),
      ),
    );
  });
}

/** Each is a label and what it does. None is taken unasked, since it may be another person's. */
async function otherWays() {
  const ways = (await session.others()).map((other) => [
    `Continue as ${other.name}${other.everyone ? " (full access)" : ""}`,
    async () => {
      const token = await session.borrow(other);
      if (!token) throw new Error("That tab has been closed or signed out");
      await useToken(token);
    },
  ]);
  const stay = async () => (session.me = await get("console/api/me"));
  if (session.token) ways.unshift(["Stay signed in as before", stay]);
  else if (!("needsToken" in document.documentElement.dataset))
    ways.push(["Continue without a token", stay]);
  return ways;
}

async function useToken(token) {
  if (!/^[!-~]+$/.test(token)) throw new Error("That holds characters that no token has");
  session.use(token);
  const me = await get("console/api/me");
  // An open gateway takes a bad token for none.
  if (!me.closed && me.name === "anonymous") throw new Error("The token is not valid");
  session.me = me;
}
