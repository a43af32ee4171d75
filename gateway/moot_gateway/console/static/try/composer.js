// Where a message is put together: text, a skill's form and files.

import { get, path, upload } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { size } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { stateOf } from "../lib/lifecycle.js";
import { button, iconButton, notice } from "../lib/widgets.js";
import { schemaForm } from "./form.js";
import { answerSchema, consentOf, termsOf } from "./question.js";
import { keep, recall } from "./saved.js";

const BESIDE_FILES = 256 * 1024; // bytes of a message that are left for its words and its form
const DOUBLE_PRESS = 1000; // ms within which a second press, with nothing entered, is a slip

export function composer(talk, chosenSkill, suggested) {
  const draft = recall("draft", talk.agent, talk.contextId) ?? { text: "", forms: {} };
  let skillForm, form, formKey, sentAt;
  let files = recall("files", talk.agent) ?? [];
  let arriving = []; // These files are still being read or uploaded.
  let takesNothing = false; // The skill's schema has no fields, as with many tools.
  const text = h("textarea", { "aria-label": "Message", rows: 1, onpaste }, suggested ?? draft.text);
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
    { onsubmit, oninput, onkeydown, novalidate: true, ondragover: (e) => e.preventDefault(), ondrop },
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

  function oninput() {
    sentAt = undefined;
    save();
  }

  function save() {
    draft.text = text.value;
    if (form && secret.hidden) draft.forms[formKey] = form.entries();
    keep(draft, "draft", talk.agent, talk.contextId);
  }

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
    const batch = [...chosen];
    picker.value = "";
    arriving.push(...batch);
    for (const file of batch) {
      showFiles(files);
      try {
        const part = await partFor(file);
        files.push(part);
      } catch (error) {
        fill(trouble, notice("bad", `${file.name} cannot be attached: ${error.message}`));
      }
      arriving = arriving.filter((each) => each !== file);
    }
    showFiles(files);
  }

  /** A file that fits goes inside the message, as every agent takes that. */
  async function partFor(file) {
    const address = talk.agent ? path`agents/${talk.agent}/files` : "files";
    const { maxFile, maxBody } = await get(address);
    if (file.size > maxFile) throw new Error(`it is larger than ${size(maxFile)} (max_file)`);
    const inline = files.reduce((sum, each) => sum + (each.raw?.length ?? 0), (file.size * 4) / 3);
    const room = maxBody - Math.min(BESIDE_FILES, maxBody / 2);
    return inline < room ? partOf(file) : upload(address, file);
  }

  function showFiles(parts) {
    files = parts;
    keep(files, "files", talk.agent);
    const remove = (item) => () => {
      showFiles(files.filter((each) => each !== item));
      text.focus();
    };
    const chip = (item) =>
      h(
        "span.chip",
        h("span.clip", item.filename),
        iconButton(`Remove ${item.filename}`, "close", remove(item)),
      );
    const pending = (file) => h("span.chip.muted", h("span.clip", `Attaching ${file.name}…`));
    fill(attached, files.map(chip), arriving.map(pending));
    send.disabled = talk.isBusy || arriving.length > 0;
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (arriving.length) return;
    if (talk.isBusy || (!files.length && performance.now() - sentAt < DOUBLE_PRESS)) return;
    const input = secret.hidden ? text : secret;
    const [typed, sent, used, key, entries] = [input.value, files, form, formKey, form?.entries()];
    const parts = compose(typed.trim() && typed);
    if (!parts?.length) return;
    sentAt = performance.now();
    input.value = "";
    used?.enter();
    showFiles([]);
    save();
    const error = await say(parts, { skill: chosenSkill(), secret: input === secret });
    if (!error) return;
    // It was refused, so it comes back here to be mended.
    sentAt = undefined;
    if (!input.hidden) input.value ||= typed;
    showFiles([...sent, ...files]);
    if (formKey === key) form?.enter(entries);
    if (formKey === key && form?.refuse(error.message)) fill(trouble);
    save();
  }

  /** Send parts, and give the error if they are refused. */
  async function say(parts, options) {
    if (talk.isBusy) return null;
    fill(trouble);
    const error = await talk.send(parts, options);
    update();
    if (error) fill(trouble, notice("bad", error.message));
    return error;
  }

  function compose(words) {
    const parts = [...(words ? [{ text: words }] : []), ...files];
    if (!form) return takesNothing && !talk.waiting && !parts.length ? [{ data: {} }] : parts;
    const given = form.read(!words); // With words to go on, the agent may work out the rest.
    return given && (given.isBlank && parts.length ? parts : [...parts, { data: given.value }]);
  }

  function update() {
    const { waiting, question, last } = talk;
    const focused = document.activeElement;
    const hadFocus = element.contains(focused) || focused === document.body;
    const isAuth = Boolean(waiting?.task) && stateOf(waiting.task) === "auth-required";
    const hidden = isAuth && !consentOf(question);
    [text.hidden, secret.hidden] = [hidden, !hidden];
    const asked = waiting && (termsOf(question).id ?? question?.messageId);
    const key = waiting ? `question ${asked}` : `skill ${chosenSkill()}`;
    const isNew = key !== formKey;
    if (isNew) {
      formKey = key;
      form = waiting ? schemaForm(answerSchema(question)) : skillForm;
      form?.enter(draft.forms[key]);
      fill(fields, form?.element);
    }
    text.placeholder = waiting
      ? form
        ? "Or answer in words"
        : "Your answer"
      : form || takesNothing
        ? "Add a message, if you like"
        : "Say what you need";
    send.disabled = talk.isBusy || arriving.length > 0;
    cancel.hidden = !last?.task || last.cancelling || !(waiting || last.busy);
    const isLost =
      focused.hidden || focused.disabled || !focused.isConnected || focused === document.body;
    if (hadFocus && (isLost || (isNew && waiting && !text.value))) focus();
  }

  function focus() {
    if (talk.waiting && form && secret.hidden) form.focus();
    else (text.hidden ? secret : text).focus({ preventScroll: true });
  }

  showFiles(files);
  return {
    element,
    update,
    focus,
    say,
    useSchema(schema) {
      skillForm = schemaForm(schema);
      takesNothing = Boolean(schema) && !skillForm;
      formKey = sentAt = undefined;
      update();
    },
    suggest(words) {
      text.value = words;
      text.focus();
      oninput();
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
