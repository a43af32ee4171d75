// Shows the parts of messages and artifacts. Files are only ever saved, never opened.

import { check, GATEWAY } from "./api.js";
import { h, outLink } from "./dom.js";
import { size } from "./format.js";
import { icon } from "./icons.js";
import { pretty, visible } from "./json.js";
import { markdown } from "./markdown.js";
import { button, code } from "./widgets.js";

const SEPARATE = "urn:moot:ext:separate:v1";
const LONGEST = 100_000; // characters shown of one part
const MOST_PARTS = 200;
const FILE = "urn:moot:ext:file:v1";
const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"]; // None can hold a script.

export const textOf = (parts = []) => parts.flatMap((part) => part.text ?? []).join("\n");

/** With `plain`, text is shown letter for letter and not as Markdown. */
export function showParts(parts = [], { plain = false } = {}) {
  return some(parts, (part) => showPart(part, plain));
}

function some(parts, show) {
  const more = parts.length - MOST_PARTS;
  return [
    parts.slice(0, MOST_PARTS).map(show),
    more > 0 && h("p.muted", `${more} more parts are not shown.`),
  ];
}

/** With `downloads`, even its text and data can be saved. */
export function showArtifact(artifact, { downloads = false, plain = false } = {}) {
  const name = artifact.name || artifact.artifactId;
  const parts = artifact.metadata?.[SEPARATE] ? artifact.parts : joined(artifact.parts ?? []);
  if (!downloads && (!artifact.name || name === "result")) return showParts(parts, { plain });
  // One part's button is in the heading. Several each have their own, and a number in their name.
  const saved = parts.filter((part) => !isFile(part));
  const only = saved.length === 1 && downloadButton(saved[0], name);
  let number = 0;
  function show(part) {
    if (only || isFile(part)) return showPart(part, plain);
    const numbered = name.replace(/(\.\w{1,5})?$/, `-${(number += 1)}$1`);
    return h(".part", h(".grow", showPart(part, plain)), downloadButton(part, numbered));
  }
  const head = h("header.row", h("strong.grow.clip", visible(name)), only);
  return h("section.artifact", head, h(".stack.tight", some(parts, show)));
}

export function showJson(value) {
  return bounded({ data: value }, visible(pretty(value)), code);
}

/** A streamed text comes as many parts, all of one file and one type. */
function joined(parts) {
  const whole = [];
  for (const part of parts) {
    const last = whole.at(-1);
    const continues = last?.text != null && part.text != null;
    const sameType = !part.mediaType || part.mediaType === (last?.mediaType || "text/plain");
    if (continues && sameType && part.filename === last.filename) last.text += part.text;
    else whole.push({ ...part });
  }
  return whole;
}

const isFile = (part) => part.raw != null || part.url != null || Boolean(part.filename);

/** Markdown often comes unlabelled. So do diffs, whose signs it would take for bullets. */
function isProse({ text, mediaType = "" }) {
  const isDiff = /^@@ -\d/m.test(text) && !text.slice(0, text.search(/^@@ -\d/m)).includes("```");
  return mediaType.startsWith("text/markdown") || (/^(text\/plain.*)?$/.test(mediaType) && !isDiff);
}

function showPart(part, plain) {
  if (isFile(part)) return showFile(part);
  if (part.text == null) return showJson(part.data);
  if (plain) return bounded(part, part.text, (text) => h("p.verbatim", text));
  return bounded(part, part.text, isProse(part) ? markdown : code);
}

function bounded(part, text, show) {
  if (text.length <= LONGEST) return show(text);
  const note = h("span.muted", "This is only the beginning.");
  return [show(text.slice(0, LONGEST)), h(".row", note, downloadButton(part, "whole"))];
}

function showFile(part) {
  const stored = storedAt(part);
  const inline = part.raw && Math.floor((part.raw.replace(/==?$/, "").length * 3) / 4);
  const bytes = Number(stored ? part.metadata[FILE].size : (inline ?? NaN));
  const details = [part.mediaType, bytes >= 0 && size(bytes), !stored && part.url].filter(Boolean);
  // A mark that turns text around would make "fdp.exe" read as a PDF.
  const [name, about] = [part.filename || "file", details.join(" · ")].map(visible);
  const words = h(
    ".grow",
    h(".clip", { title: name }, name),
    h(".muted.small.clip", { title: about }, about),
  );
  const linked = () => (stored ? fetchButton(part, stored, name) : outLink(part.url, "Open link"));
  const action = part.url == null ? downloadButton(part, "file") : linked();
  return [
    part.raw && PICTURES.includes(part.mediaType) && picture(part, name),
    h(".file", icon("file"), words, action.matches("a, button") && action),
  ];
}

/** Where this gateway serves a stored file. The link's own address is not followed. */
function storedAt({ url, metadata }) {
  return metadata?.[FILE] && url?.match(/\/(files\/moot_file_[\w-]+\.[0-9a-f]+)$/)?.[1];
}

/** The browser streams the file to disk. It would not say why a link fails, so that is tried first. */
function fetchButton(part, address, name) {
  async function fetchFile() {
    try {
      await check(address);
      h("a", { href: new URL(address, GATEWAY).href, download: "" }).click();
    } catch (error) {
      if (error.passing) element.title = error.message;
      else if (error.status === 404) element.replaceWith(outLink(part.url, "Open link"));
      else element.replaceWith(h("span.muted.small", "This link has ended. Reload for a new one."));
    }
  }
  const element = button("Download", "download", fetchFile, "small");
  element.setAttribute("aria-label", `Download ${name}`);
  return element;
}

function picture({ mediaType, raw }, alt) {
  const onerror = ({ target }) => (target.hidden = true);
  return h("img.picture", { src: `data:${mediaType};base64,${raw}`, alt, onerror });
}

function downloadButton(part, name) {
  const ending =
    part.raw != null ? "" : part.text == null ? ".json" : isProse(part) ? ".md" : ".txt";
  const wanted = part.filename || (/\.\w{1,5}$/.test(name) ? name : name + ending);
  const filename = wanted.replace(/[\p{C}/\\:]/gu, "_");
  const element = button("Download", "download", () => save(part, filename), "small");
  element.setAttribute("aria-label", `Download ${filename}`);
  return element;
}

function save(part, filename) {
  const content = part.raw == null ? (part.text ?? pretty(part.data)) : decode(part.raw);
  // A blob has the console's origin. Whatever type the agent named, this one is never rendered.
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href, download: filename }).click();
  setTimeout(URL.revokeObjectURL, 10_000, href);
}

function decode(base64) {
  return Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
}
