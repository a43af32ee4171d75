import { h, outLink } from "./dom.js";

const DEEPEST = 4;

// Every span has a longest length, so that a text full of unclosed marks cannot hang the page.
const SPANS = [
  // In a Windows path or a regular expression, a backslash escapes nothing of Markdown's.
  [/(?:(?<=\b[A-Za-z]:|(?:^|\s)\.\.?)|(?=\S{0,200}?\\[^\s!-/:-@[-`{-~]))\\\S{0,1000}/, ([all]) => all],
  [/\\([!-/:-@[-`{-~])/, ([, mark]) => mark],
  [
    /(?<!`)(`{1,3})(?!`)([^]{1,500}?)(?<!`)\1(?!`)/,
    ([, , text]) => h("code", text.replace(/^ (.*) $/, "$1")),
  ],
  // An image is only linked to: loading it would tell its host who is reading.
  [
    /!?\[((?:\\.|[^[\]\\]){0,300})\]\(((?:[^\s()]|\([^\s()]{0,100}\)){1,1000})(?: "[^"]{0,200}")?\)/,
    ([, text, address], within) => outLink(address, text ? within(text) : address),
  ],
  [/<(https?:\/\/[^\s<>]{1,1000})>/, ([, address]) => outLink(address, address)],
  [/\bhttps?:\/\/[^\s<>]{0,1000}[^\s<>.,:;!?)\]'"*_]/, ([address]) => outLink(address, address)],
  [
    /\*\*\*(?=[^\s*])([^]{1,500}?)(?<![\s\\])\*\*\*/,
    ([, text], within) => h("strong", h("em", within(text))),
  ],
  [
    /\*\*(?=[^\s*])([^]{1,500}?)(?<![\s\\])\*\*(?!\*)/,
    ([, text], within) => h("strong", within(text)),
  ],
  [
    /(?<![\w*])\*(?=[^\s*])([^]{1,500}?)(?<![\s\\*])\*(?![\w*])/,
    ([, text], within) => h("em", within(text)),
  ],
  [/\b_(?=[^\s_])([^]{1,500}?)(?<![\s\\_])_\b/, ([, text], within) => h("em", within(text))],
  [/~~(?=[^\s~])([^]{1,500}?)(?<!\s)~~/, ([, text], within) => h("del", within(text))],
].map(([pattern, make]) => [new RegExp(pattern, "y"), make]);

export function inline(text, depth = 0) {
  if (depth > DEEPEST) return [text];
  const within = (inner) => inline(inner, depth + 1);
  const opening = /[\\`[<*_~]|!\[|http/g;
  const found = [];
  let done = 0;
  for (let mark; (mark = opening.exec(text));) {
    for (const [pattern, make] of SPANS) {
      pattern.lastIndex = mark.index;
      const span = pattern.exec(text);
      if (span) {
        found.push(text.slice(done, mark.index), make(span, within));
        done = opening.lastIndex = mark.index + span[0].length;
        break;
      }
    }
  }
  return [...found, text.slice(done)];
}
