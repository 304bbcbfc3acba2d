// Text that was written for a terminal: logs, printed lines, and the errors of Keras.

const ESCAPES = /\x1b\[[0-9;?]*[A-Za-z]/g; // a terminal's colours

/** A progress bar redraws its line after each carriage return, so only the last version is kept.
 * A return at the very end stays, since the next poll may bring what overwrites that line. */
export function asOnATerminal(text) {
  const lines = text.replace(ESCAPES, "").replaceAll("\b", "").split("\n");
  const shown = lines.map((line) => line.split("\r").findLast(Boolean) ?? "");
  return shown.join("\n") + (lines.at(-1).endsWith("\r") ? "\r" : "");
}
