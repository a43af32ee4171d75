// Where a message is put together: text, a skill's form and files.

import { fill, h } from "../lib/dom.js";
import { size } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { stateOf } from "../lib/lifecycle.js";
import { button, iconButton, notice } from "../lib/widgets.js";
import { answerSchema } from "./question.js";
import { schemaForm } from "./schema.js";

// The gateway has its own, lower limit and names it. This one only keeps the tab from freezing.
const MOST_BYTES = 100e6;

export function composer(talk, chosenSkill, draft) {
  let skillForm, form, question;
  let files = [];
  let takesNothing = false; // The skill's schema has no fields, as with many tools.
  const text = h("textarea", { "aria-label": "Message", rows: 1, onpaste }, draft);
  const secret = h("input", {
    type: "password",
    "aria-label": "Credential",
    placeholder: "Credential",
    autocomplete: "off",
  });
  const picker = h("input", {
    type: "file",
    multiple: true,
    hidden: true,
    onchange: () => attach(picker.files),
  });
  const [fields, attached, trouble] = [h(""), h(".chips"), h("")];
  const send = h("button.button.primary", icon("send"), "Send");
  const cancel = button("Cancel task", "", () => talk.cancel());
  const element = h(
    "form.composer.panel",
    { onsubmit, onkeydown, novalidate: true, ondragover: (e) => e.preventDefault(), ondrop },
    trouble,
    fields,
    attached,
    text,
    secret,
    h(
      ".row.nowrap",
      button("Attach", "plus", () => picker.click(), "plain.small"),
      picker,
      h("span.grow"),
      cancel,
      send,
    ),
  );

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (!event.target.matches("textarea:not(.lines)")) return;
    event.preventDefault();
    element.requestSubmit();
  }

  function onpaste(event) {
    if (!event.clipboardData.types.includes("text/plain")) attach(event.clipboardData.files);
  }

  function ondrop(event) {
    if (event.dataTransfer.files.length) event.preventDefault();
    attach(event.dataTransfer.files);
  }

  async function attach(chosen) {
    fill(trouble);
    for (const file of [...chosen]) {
      try {
        if (file.size > MOST_BYTES) throw new Error(`it is larger than ${size(MOST_BYTES)}`);
        files.push({ file, part: await partOf(file) });
      } catch (error) {
        fill(trouble, notice("bad", `${file.name} cannot be attached: ${error.message}`));
      }
    }
    picker.value = "";
    showFiles(files);
  }

  function showFiles(kept) {
    files = kept;
    const remove = (item) => () => {
      showFiles(files.filter((each) => each !== item));
      text.focus();
    };
    const chip = (item) =>
      h(
        "span.chip",
        h("span.clip", item.file.name),
        iconButton(`Remove ${item.file.name}`, "close", remove(item)),
      );
    fill(attached, files.map(chip));
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (talk.last?.busy) return;
    const input = secret.hidden ? text : secret;
    const [typed, sent] = [input.value, files];
    const parts = compose(typed.trim() && typed);
    if (!parts?.length) return;
    input.value = "";
    showFiles([]);
    fill(trouble);
    await talk.send(parts, { skill: chosenSkill(), secret: input === secret });
    const { error, task } = talk.last;
    if (error && !error.passing && !task) {
      // It was refused, so it comes back here to be mended.
      talk.withdraw();
      input.value ||= typed;
      showFiles([...sent, ...files]);
      fill(trouble, notice("bad", error.message));
    }
  }

  function compose(words) {
    const parts = [...(words ? [{ text: words }] : []), ...files.map((each) => each.part)];
    if (!form) return takesNothing && !question && !parts.length ? [{ data: {} }] : parts;
    const data = form.read(!words); // With words to go on, the agent may work out the rest.
    return data && (Object.keys(data).length || !parts.length ? [...parts, { data }] : parts);
  }

  function update() {
    const { waiting, last } = talk;
    const hadFocus =
      element.contains(document.activeElement) || document.activeElement === document.body;
    const hidden = Boolean(waiting) && stateOf(waiting) === "auth-required";
    const focused = document.activeElement;
    [text.hidden, secret.hidden] = [hidden, !hidden];
    if (question !== waiting) {
      question = waiting;
      form = waiting ? schemaForm(answerSchema(waiting)) : skillForm;
      fill(fields, form?.element);
    }
    text.placeholder = waiting
      ? "Your answer"
      : form || takesNothing
        ? "Add a message, if you like"
        : "Say what you need";
    send.disabled = Boolean(last?.busy);
    cancel.hidden = !(waiting || (last?.busy && last.task));
    if (
      hadFocus &&
      (focused.hidden || focused.disabled || !focused.isConnected || focused === document.body)
    ) {
      (hidden ? secret : text).focus({ preventScroll: true });
    }
  }

  return {
    element,
    update,
    focus: () => (text.hidden ? secret : text).focus({ preventScroll: true }),
    useSchema(schema) {
      skillForm = schemaForm(schema);
      takesNothing = Boolean(schema) && !skillForm;
      question = undefined;
      update();
    },
    suggest(words) {
      text.value = words;
      text.focus();
    },
  };
}

function partOf(file) {
  return new Promise((done, fail) => {
    const reader = new FileReader();
    reader.onerror = () => fail(reader.error);
    reader.onload = () => {
      const raw = file.size ? reader.result.slice(reader.result.lastIndexOf(",") + 1) : "";
      done({ raw, filename: file.name, mediaType: file.type || "application/octet-stream" });
    };
    reader.readAsDataURL(file);
  });
}
