// A page and its filters are in the URL's fragment, so that every view can be linked to.

import { path, queryString } from "./api.js";

export const to = {
  agents: (query) => `#/agents${queryString(query)}`,
  agent: (name) => path`#/agents/${name}`,
  map: (query) => `#/map${queryString(query)}`,
  try: (query) => `#/try${queryString(query)}`,
  inbox: () => "#/inbox",
  tasks: (query) => `#/tasks${queryString(query)}`,
  task: (id, agent) => path`#/tasks/${id}` + queryString({ agent }),
  memory: (query) => `#/memory${queryString(query)}`,
  usage: (query) => `#/usage${queryString(query)}`,
  grants: () => "#/grants",
  consent: (id) => path`#/consent/${id}`,
  corrections: () => "#/corrections",
  audit: (query) => `#/audit${queryString(query)}`,
};

export function currentRoute() {
  const [, section, id, query] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)/s);
  const values = Object.fromEntries(new URLSearchParams(query));
  try {
    return { section: section || "agents", id: decodeURIComponent(id), query: values };
  } catch {
    return { section: "", id: "", query: {} };
  }
}

/** Note a change of filters in the address, without drawing the page anew. */
export function remember(address, pages = []) {
  history.replaceState({ pages }, "", address);
  noteList();
}

const lists = new Map();

function noteList() {
  const { section, id } = currentRoute();
  if (!id) lists.set(section, location.hash);
}

noteList();
addEventListener("hashchange", noteList);

/** The address of a section's list, with the filters that it was left with. */
export const backTo = (section) =>
  lists.get(section)?.startsWith("#/") ? lists.get(section) : to[section]();

/** The pages of a list that had been turned, for when Back or a reload returns to it. */
export const turnedPages = () => history.state?.pages ?? [];
