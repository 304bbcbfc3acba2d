// Choosing one line to stand for a failure, whose reason may be a whole traceback.

import { asOnATerminal } from "./terminal.js";

const TRACEBACK = /^(?!\s).*Traceback \(most recent call last\):$/;
const EXCEPTION = /^(.*?\b[\w.]*(?:Error|Exception)): ?(.*)$/;
const FRAME = /^\s*File ["<]/;
const ARGUMENTS = /^\s*(Call arguments|Arguments) received by /;
const LAYER = /Exception encountered when calling (.*?)\.?$/;
// Keras and TensorFlow put these lines before the message that says what went wrong.
const PREAMBLE =
  /^(Exception encountered when calling |in user code:|Graph execution error:|Detected at node |$)/;

export function headlineOf(reason) {
  const lines = asOnATerminal(reason).split("\n");
  const lastTraceback = lines.findLastIndex((line) => TRACEBACK.test(line));
  const [first = "", ...rest] = withoutFrames(lines.slice(lastTraceback + 1));
  const [, type, message] = first.match(EXCEPTION) ?? [];
  if (!type || !PREAMBLE.test(message)) return first || reason.trim();

  const end = rest.findIndex((line) => ARGUMENTS.test(line));
  const cause = rest.slice(0, end < 0 ? rest.length : end).find((line) => !PREAMBLE.test(line));
  if (!cause) return first;
  const headline = EXCEPTION.test(cause) ? cause : `${type}: ${cause}`;
  const layer = message.match(LAYER)?.[1];
  return layer ? `${headline} (in ${layer})` : headline;
}

/** The lines that are not blank, nor a stack frame, nor the source that is indented under one. */
function withoutFrames(lines) {
  const kept = [];
  let frameIndent = Infinity;
  for (const line of lines) {
    const indent = line.search(/\S/);
    if (FRAME.test(line)) {
      frameIndent = indent;
    } else if (indent < 0) {
      frameIndent = Infinity;
    } else if (indent <= frameIndent) {
      frameIndent = Infinity;
      kept.push(line.trim());
    }
  }
  return kept;
}
