// Syntax highlighting for each kind of constraint. Validation is left to the readers in modules/grammar.
import { simpleMode, StreamLanguage } from "./codemirror.min.js";

const rule = (regex, token, options) => ({ regex, token, ...options });
const ESCAPE = rule(/\\(?:[pPNux]\{[^}]*\}|x\p{AHex}{2}|u\p{AHex}{4}|U\p{AHex}{8}|.)/u, "atom");
const COUNT = rule(/\{[\d, ]+\}/, "number");
const KEY = rule(/"(?:[^"\\]|\\.)*"(?=\s*:)/, "propertyName");

/** The rules inside a string or a character class, which may span lines. */
const until = (closing, token) => [
  ESCAPE,
  rule(new RegExp(`[^\\\\${closing}]+`), token),
  rule(new RegExp(closing), token, { pop: true }),
];

const MODES = {
  gbnf: {
    start: [
      rule(/#.*/, "comment"),
      rule(/[\w-]+(?=\s*::=)/, "def"),
      rule(/[\w-]+/, "variableName"),
      rule(/"/, "string", { push: "text" }),
      rule(/\[/, "regexp", { push: "set" }),
      rule(/\./, "regexp"),
      rule(/!?<[^>]+>/, "atom"),
      COUNT,
      rule(/::=|[|*+?]/, "operator"),
    ],
    text: until('"', "string"),
    set: until("\\]", "regexp"),
  },
  lark: {
    start: [
      rule(/(?:#|\/\/).*/, "comment"),
      rule(/%\w+/, "keyword"),
      KEY, // In the schema after %json.
      rule(/"(?:[^"\\]|\\.)*"?i?/, "string"),
      rule(/\/(?:[^/\\]|\\.)+\/[imslux]*/, "regexp"),
      rule(/[a-z_]\w*(?=\s*(?:\{[\w\s,]*\})?(?:\.-?\d+)?\s*:)/i, "def"),
      rule(/[a-z_]\w*/i, "variableName"),
      COUNT,
      rule(/\d+/, "number"),
      rule(/->|\.\.|[:|*+?!~]/, "operator"),
    ],
  },
  regex: {
    start: [
      ESCAPE,
      rule(/\(\?#[^)]*\)/, "comment"),
      rule(/\(\?(?:P?<\w+>|<?[=!]|[a-z-]*[:)])/, "keyword"),
      rule(/\[\^?\]?/, "regexp", { push: "set" }),
      rule(/\./, "regexp"),
      COUNT,
      rule(/[|*+?^$]/, "operator"),
      rule(/[^\\[().{|*+?^$]+/, "string"),
    ],
    set: until("\\]", "regexp"),
  },
  json: {
    start: [
      rule(/(?:\/\/|```|~~~).*/, "comment"),
      rule(/\/\*/, "comment", { push: "comment" }),
      KEY,
      rule(/"(?:[^"\\]|\\.)*"?/, "string"),
      rule(/-?\d[\d.e+-]*/i, "number"),
      rule(/(?:true|false|null)\b/, "atom"),
      rule(/\w+/, null),
    ],
    comment: [rule(/.*?\*\//, "comment", { pop: true }), rule(/.+/, "comment")],
  },
};

export const LANGUAGES = new Map(Object.entries(MODES).map(([name, mode]) => [name, StreamLanguage.define(simpleMode(mode))]));
