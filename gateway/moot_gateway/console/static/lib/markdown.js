// The Markdown that agents commonly write, made straight into elements. HTML stays text.

import { h } from "./dom.js";
import { inline } from "./markdown_inline.js";
import { code } from "./widgets.js";

const DEEPEST = 8;
const MOST_COLUMNS = 40;
const FENCE = /^ {0,3}(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,200} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) {1,4}/;
const INDENTED = /^ {4}/;

export function markdown(text) {
  const lines = text
    .split(/\r?\n/)
    .map((line) => line.replace(/^\t+/, (tabs) => "    ".repeat(tabs.length)));
  return h(".prose", blocks(lines, 0));
}

/** Each reader is given the lines and a place, and gives an element and the next place, or nothing. */
function blocks(lines, depth) {
  if (depth > DEEPEST) return h("p", lines.join("\n"));
  const found = [];
  for (let at = 0; at < lines.length;) {
    if (!lines[at].trim()) {
      at += 1;
      continue;
    }
    for (const read of [fenced, indented, title, rule, quote, list, grid, paragraph]) {
      const block = read(lines, at, depth);
      if (block) {
        found.push(block[0]);
        at = block[1];
        break;
      }
    }
  }
  return found;
}

function runEnd(lines, from, belongs) {
  while (from < lines.length && belongs(lines[from], from)) from += 1;
  return from;
}

function fenced(lines, at) {
  const mark = lines[at].match(FENCE)?.[1];
  if (!mark) return;
  const closes = (line) => line.startsWith(mark) && [...line].every((each) => each === mark[0]);
  const end = runEnd(lines, at + 1, (line) => !closes(line.trim()));
  return [code(lines.slice(at + 1, end).join("\n")), end + 1];
}

function indented(lines, at) {
  if (!INDENTED.test(lines[at])) return;
  const end = runEnd(lines, at, (line) => INDENTED.test(line) || !line.trim());
  return [
    code(
      lines
        .slice(at, end)
        .map((line) => line.slice(4))
        .join("\n")
        .trimEnd(),
    ),
    end,
  ];
}

function title(lines, at) {
  const found = lines[at].match(HEADING);
  // The page has the first two levels for itself.
  return found && [h(`h${Math.min(found[1].length + 2, 6)}`, inline(found[2])), at + 1];
}

function rule(lines, at) {
  return RULE.test(lines[at]) && [h("hr"), at + 1];
}

function quote(lines, at, depth) {
  const end = runEnd(lines, at, (line) => QUOTE.test(line));
  const within = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at && [h("blockquote", blocks(within, depth + 1)), end];
}

function list(lines, at, depth) {
  const first = lines[at].match(ITEM);
  if (!first) return;
  const items = [];
  for (let mark; (mark = lines[at]?.match(ITEM)) && !mark[2] === !first[2];) {
    const inside = (line) => !line.trim() || line.search(/\S/) >= mark[1].length + 2;
    const end = runEnd(lines, at + 1, inside);
    const margin = new RegExp(`^ {0,${mark[0].length}}`);
    const rest = lines.slice(at + 1, end).map((line) => line.replace(margin, ""));
    const opening = lines[at]
      .slice(mark[0].length)
      .replace(/^\[ \] /, "☐ ")
      .replace(/^\[x\] /i, "☑ ");
    items.push(h("li", blocks([opening, ...rest], depth + 1)));
    at = end;
  }
  return [h(first[2] ? "ol" : "ul", { start: first[2] }, items), at];
}

function cells(line) {
  const within = line
    .trim()
    .replace(/^\|/, "")
    .replace(/(?<!\\)\|$/, "");
  return within.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function opensGrid(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return false;
  const marks = cells(lines[at + 1]);
  return marks.length <= MOST_COLUMNS && marks.every((mark) => /^:?-+:?$/.test(mark));
}

function grid(lines, at) {
  if (!opensGrid(lines, at)) return;
  const sides = cells(lines[at + 1]).map((mark) => (/^-+:$/.test(mark) ? "right" : ""));
  const row = (tag, line) =>
    h(
      "tr",
      cells(line).map((cell, n) => h(`${tag}.${sides[n] ?? ""}`, inline(cell))),
    );
  const end = runEnd(lines, at + 2, (line) => line.includes("|"));
  const body = lines.slice(at + 2, end).map((line) => row("td", line));
  return [h(".scroll", h("table", h("thead", row("th", lines[at])), h("tbody", body))), end];
}

/** Line breaks are kept, since much of what agents say is plain text. */
function paragraph(lines, at) {
  const opens = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((each) => each.test(line));
  const end = runEnd(
    lines,
    at + 1,
    (line, n) => line.trim() && !opens(line) && !opensGrid(lines, n),
  );
  return [h("p", inline(lines.slice(at, end).join("\n"))), end];
}
