import { agentPage } from "./agents/detail.js";
import { agentsPage } from "./agents/list.js";
import { auditPage } from "./audit.js";
import { consentPage } from "./grants/consent.js";
import { grantsPage } from "./grants/list.js";
import { correctionsPage } from "./corrections.js";
import { keepCounting } from "./inbox/count.js";
import { inboxPage } from "./inbox/page.js";
import { get } from "./lib/api.js";
import { fill, h } from "./lib/dom.js";
import { currentRoute, to } from "./lib/routes.js";
import { session } from "./lib/session.js";
import { empty } from "./lib/widgets.js";
import { mapPage } from "./map/page.js";
import { memoryPage } from "./memory.js";
import { shell } from "./shell.js";
import { linkCode, signIn, signInForm } from "./sign_in.js";
import { taskPage } from "./tasks/detail.js";
import { tasksPage } from "./tasks/list.js";
import { tryPage } from "./try/page.js";
import { usagePage } from "./usage/page.js";

// Each section's page, and the page of one of its items. A page is given the route and a signal
// that aborts when it is left.
const PAGES = new Map([
  ["agents", [agentsPage, agentPage]],
  ["map", [mapPage]],
  ["try", [tryPage]],
  ["inbox", [inboxPage]],
  ["tasks", [tasksPage, taskPage]],
  ["memory", [memoryPage]],
  ["usage", [usagePage]],
  ["grants", [grantsPage]],
  ["consent", [consentPage, consentPage]],
  ["corrections", [correctionsPage]],
  ["audit", [auditPage]],
]);

const CHECK_PERIOD = 5000;

const signedIn = new AbortController();
let frame, leaving;

function show() {
  leaving?.abort();
  document.querySelector("dialog")?.close();
  leaving = new AbortController();
  const route = currentRoute();
  const page = PAGES.get(route.section)?.[route.id ? 1 : 0] ?? missingPage;
  frame.show(route, page({ ...route, signal: leaving.signal }));
}

function missingPage() {
  return empty("search", "No such page", h("a", { href: to.agents() }, "See the agents"));
}

addEventListener("hashchange", () => {
  if (linkCode()) location.reload();
  else if (frame) show();
});

// A 401 may be an agent's own, passed on. Only the gateway's word ends the session.
let checking = false;
async function checkSession() {
  if (checking || !frame) return;
  checking = true;
  try {
    const me = await get("console/api/me");
    // What is on the screen was chosen for the rights that the caller had.
    if (JSON.stringify(me) !== JSON.stringify(session.me)) location.reload();
  } catch (error) {
    if (error.status === 401) await endSession(error.message);
  }
  checking = false;
}

async function endSession(reason) {
  leaving.abort();
  signedIn.abort();
  document.querySelector("dialog")?.close();
  frame = null;
  session.use("");
  await signInForm(reason);
  location.reload();
}

// Some pages ask the gateway for nothing more, and would never learn of a revocation.
setInterval(() => document.hidden || checkSession(), CHECK_PERIOD);
document.addEventListener("visibilitychange", () => document.hidden || checkSession());
addEventListener("refused", checkSession);

await signIn();
frame = shell();
fill(document.body, frame.elements);
show();
keepCounting(signedIn.signal);
