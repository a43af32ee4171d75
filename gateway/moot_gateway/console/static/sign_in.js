import { get, post } from "./lib/api.js";
import { fill, h } from "./lib/dom.js";
import { remember, to } from "./lib/routes.js";
import { session } from "./lib/session.js";
import { loading } from "./lib/watch.js";
import { button, code, notice } from "./lib/widgets.js";
import { brand } from "./shell.js";

export const linkCode = () => location.hash.match(/^#code=(.*)/)?.[1];

/** Ends once `session.me` is known. */
export async function signIn() {
  fill(document.body, h("main.door", loading()));
  let problem = await redeem();
  if (!session.token) await session.borrow();
  if (!session.token && "needsToken" in document.documentElement.dataset)
    return signInForm(problem);
  try {
    session.me = await get("console/api/me");
  } catch (error) {
    if (error.status !== 401 || session.token) problem ||= error.message;
    if (error.status === 401) session.use("");
    await signInForm(problem, error.status !== 401);
  }
}

async function redeem() {
  const found = linkCode();
  if (found === undefined) return "";
  remember(to.agents()); // The code stays out of the history.
  try {
    session.use((await post("console/api/sign-in", { code: found })).token);
    return "";
  } catch (error) {
    return error.message;
  }
}

/** Ends once a token has been taken. */
export function signInForm(problem, mayRetry = false) {
  const trouble = h("");
  const input = h("input", { type: "password", id: "token", autocomplete: "off", required: true });
  const retry = mayRetry && button("Try again", "", () => location.reload(), "small");
  if (problem) fill(trouble, notice("bad", h(".row", h("span.grow", problem), retry)));
  return new Promise((done) => {
    async function onsubmit(event) {
      event.preventDefault();
      try {
        await useToken(input.value.trim().replace(/^Bearer /i, ""));
        done();
      } catch (error) {
        session.use("");
        fill(trouble, notice("bad", error.message));
        input.select();
      }
    }
    const form = h(
      "form.panel.stack",
      { onsubmit },
      h("h1", "Sign in"),
      trouble,
      h("p.muted", "Where the mesh runs, this command prints a link that signs you in:"),
      code("moot console"),
      h(".field", h("label", { for: "token" }, "Or paste a token"), input),
      h("button.button.primary", "Sign in"),
    );
    document.title = "Sign in · Moot";
    fill(document.body, h("main.door", brand(), form));
    input.focus();
  });
}

async function useToken(token) {
  if (!/^[!-~]+$/.test(token)) throw new Error("That holds characters that no token has");
  session.use(token);
  const me = await get("console/api/me");
  // An open gateway takes a bad token for none.
  if (!me.closed && me.name === "anonymous") throw new Error("The token is not valid");
  session.me = me;
}
