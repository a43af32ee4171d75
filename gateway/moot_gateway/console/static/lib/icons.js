import { svg } from "./dom.js";

const ring = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;
const SHIELD = "M10 2.5l6 2v5c0 4-2.6 6.5-6 8-3.4-1.5-6-4-6-8v-5z";

const PATHS = {
  agents: "M3 3h5.5v5.5H3zM11.5 3H17v5.5h-5.5zM3 11.5h5.5V17H3zM11.5 11.5H17V17h-5.5z",
  map: `${ring(4.5, 10, 2.2)}${ring(15, 4.7, 2.2)}${ring(15, 15.3, 2.2)}M6.5 9L13 5.7M6.5 11l6.5 3.3`,
  try: "M3 4h14v9.5H9L5.5 17v-3.5H3z",
  inbox: "M3 11l2-7h10l2 7v5H3zM3 11h4l1 2h4l1-2h4",
  memory: "M5 2.5h10v15l-5-3.5-5 3.5z",
  usage: "M3 17h14M5.5 14v-4M10 14V3.5M14.5 14V7",
  tasks: "M3 5h9M6 10h11M9 15h5",
  grants: `${ring(6.5, 13.5, 3.5)}M9 11l7.5-7.5M13.5 6.5L16 9`,
  corrections: "M4 17v-5a4 4 0 0 1 4-4h8M12.5 4.5L16 8l-3.5 3.5",
  audit: "M5 2.5h10v15H5zM8 7h4M8 10h4M8 13h2",
  verified: `${SHIELD}M7.3 10l2 2 3.5-4`,
  unverified: `${SHIELD}M10 6.5v4M10 13v.1`,
  search: `${ring(9, 9, 5.5)}M13.2 13.2L17 17`,
  theme: `${ring(10, 10, 7)}M10 3v14M10 7l4-2.5M10 11l6.3-3.8M10 15l6.7-4`,
  leave: "M8 3.5H4v13h4M8.5 10H17M14 7l3 3-3 3",
  copy: "M7 7h10v10H7zM13 4.5V3H3v10h1.5",
  check: "M4 10.5l4 4 8-9",
  close: "M5 5l10 10M15 5L5 15",
  download: "M10 3v10M6 9.5l4 4 4-4M4 17h12",
  file: "M5 2.5h6.5L15.5 6.5v11H5zM11 2.5V7h4.5",
  plus: "M10 4v12M4 10h12",
  send: "M10 16V4M5 9l5-5 5 5",
  left: "M12 5l-5 5 5 5",
  right: "M8 5l5 5-5 5",
  terminal: "M4 6l4 4-4 4M10.5 14.5H16",
  warning: "M10 3l7.5 13.5h-15zM10 8.5v3.5M10 14.2v.1",
  person: `${ring(10, 7, 3)}M4 17c.5-3 3-4.5 6-4.5s5.5 1.5 6 4.5`,
};

export function icon(name) {
  return svg("svg.icon", { viewBox: "0 0 20 20", "aria-hidden": true }, iconPath(name));
}

export const iconPath = (name) => svg("path", { d: PATHS[name] });
