import { get, post } from "./lib/api.js";
import { confirmation } from "./lib/confirmation.js";
import { h } from "./lib/dom.js";
import { number } from "./lib/format.js";
import { remember, to, turnedPages } from "./lib/routes.js";
import { session } from "./lib/session.js";
import { watch } from "./lib/watch.js";
import { button, empty, heading, notice, pager, searchBox, when } from "./lib/widgets.js";

const PAGE = 50;
const memories = (total) => `${number(total)} ${total === 1 ? "memory" : "memories"}`;

export function memoryPage({ query, signal }) {
  const wanted = { text: query.text, user: query.user };
  let pages = turnedPages();
  const turnTo = (marks) => {
    pages = marks;
    remember(to.memory(wanted), pages);
    list.reload();
    scrollTo(0, 0);
  };
  const filter = (name) => (value) => {
    wanted[name] = value;
    turnTo([]);
  };

  // It acts for the user whose memories are on the screen, whatever the filter says by then.
  const forget = (title, content, asked) =>
    confirmation(title, () => ({
      label: "Forget",
      content,
      async perform() {
        const { ids, unreachable } = await post("memories/forget", asked);
        list.reload();
        if (!ids.length && unreachable.length)
          return notice("warn", `${unreachable.join(", ")} did not answer, and forgot nothing.`);
      },
    }));

  function card(memory, user) {
    const act = () =>
      forget(
        "Forget this memory?",
        [h("p.remembered", memory.text), h("p.muted", "What was derived from it goes too.")],
        { user, ids: [memory.id] },
      );
    const facts = [
      h("strong", memory.agent),
      when(memory.when),
      memory.cites.length > 0 && h("span", `Derived from ${memories(memory.cites.length)}`),
      memory.superseded && h("span.status.quiet", "Superseded"),
    ];
    return h(
      "li.panel",
      h(".grow", h("p.remembered", { dir: "auto" }, memory.text), h(".row.muted", facts)),
      button("Forget", "", act),
    );
  }

  function draw({ memories: found, total, next, unreachable, user }) {
    const whom = user || "you";
    const all = () =>
      forget(
        "Forget everything?",
        h("p", `Every agent forgets all that it remembers about ${whom}. This cannot be undone.`),
        { user, all: true },
      );
    const earlier = pages.length > 0 && (() => turnTo(pages.slice(0, -1)));
    return [
      unreachable.length > 0 &&
        notice("warn", `${unreachable.join(", ")} did not answer, and may remember more.`),
      total === 0
        ? empty("memory", "Nothing is remembered", `No agent that answered remembers ${whom}.`)
        : [
            h("ol.memories.stack.tight", found.map((each) => card(each, user))),
            pager(memories(total), earlier, next && (() => turnTo([...pages, next]))),
            h("", button("Forget everything", "", all)),
          ],
    ];
  }

  const list = watch({
    async load(signal) {
      const asked = { ...wanted, before: pages.at(-1), limit: PAGE };
      return { ...(await get("memories", asked, signal)), user: asked.user ?? "" };
    },
    draw,
    signal,
  });
  const userBox = session.me.operator && searchBox("User", wanted.user, filter("user"), signal);
  if (userBox) userBox.classList.add("short");
  return [
    heading("Memory", "What agents remember about you, latest first. A search puts the best first."),
    h(".toolbar", searchBox("Search memories", wanted.text, filter("text"), signal), userBox),
    list,
  ];
}
