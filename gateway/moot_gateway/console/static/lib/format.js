export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function duration(ms) {
  if (ms < 1) return "<1 ms";
  if (ms < 999.5) return `${Math.round(ms)} ms`;
  if (ms < 60_000) return `${+(ms / 1000).toFixed(ms < 10_000 ? 2 : 1)} s`;
  const [size, unit, smaller] = ms < 3_600_000 ? [1000, "min", "s"] : [60_000, "h", "min"];
  const whole = Math.round(ms / size);
  return `${Math.floor(whole / 60)} ${unit}${whole % 60 ? ` ${whole % 60} ${smaller}` : ""}`;
}

export function size(bytes) {
  if (bytes < 1000) return `${bytes} B`;
  return bytes < 1e6 ? `${(bytes / 1e3).toFixed(1)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

export function ago(date) {
  const seconds = (Date.now() - date) / 1000;
  if (seconds < 60) return "just now";
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ago`;
  if (seconds < 86_400) return `${Math.floor(seconds / 3600)} h ago`;
  return date.toLocaleDateString(undefined, { dateStyle: "medium" });
}

/** A length of time that lies ahead, roughly. It is rounded down, so that none is promised. */
export function span(ms) {
  const minutes = Math.floor(ms / 60_000);
  if (minutes < 1) return "under a minute";
  if (minutes < 60) return `${minutes} min`;
  const hours = Math.floor(minutes / 60);
  if (hours < 24) return duration(minutes * 60_000);
  return count(Math.floor(hours / 24), "day") + (hours % 24 ? ` ${hours % 24} h` : "");
}
