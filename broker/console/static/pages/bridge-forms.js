// The forms that define a shovel or a federation upstream.

import { create, find, path, update } from "../core/api.js";
import { nameWarnings } from "../core/mistakes.js";
import { entries } from "../widgets/entries.js";
import { choice, text } from "../widgets/fields.js";
import { ask } from "../widgets/form.js";
import { capacityFor } from "../widgets/usage.js";

const HERE = "amqp://";
const URI_HINT = "As in amqps://USER:PASSWORD@HOST/VHOST.";
const ACK_MODE = { key: "ack-mode", hint: "on-confirm (the default), on-publish or no-ack." };
const RECONNECT = { key: "reconnect-delay", type: "number", hint: "In seconds. The default is 5." };

export const SHOVEL = {
  component: "shovel",
  noun: "shovel",
  uris: { "src-uri": "Source broker", "dest-uri": "Destination broker" },
  uriHint: `${URI_HINT} ${HERE} alone is this virtual host.`,
  defaultUri: HERE,
  // Each follows the URI before it. An exchange can take its place, among the further keys.
  texts: { "src-queue": "Source queue", "dest-queue": "Destination queue" },
  keys: [
    { key: "src-exchange", hint: "In place of the source queue." },
    { key: "src-exchange-key", hint: "The key with which to bind to the source exchange." },
    { key: "dest-exchange", hint: "In place of the destination queue." },
    { key: "dest-exchange-key", hint: "The routing key. The default is each message's own." },
    { key: "dest-queue-args", type: "JSON", hint: "For a destination queue that is missing." },
    { key: "src-consumer-args", type: "JSON", hint: 'As in {"x-stream-offset": "first"}.' },
    { key: "src-prefetch-count", type: "number", hint: "The default is 1000." },
    { key: "src-delete-after", hint: "never, queue-length, or a number of messages." },
    { key: "dest-keep-offsets", type: "boolean", hint: "Copies a stream with its offsets." },
    ACK_MODE,
    RECONNECT,
  ],
  onStart: "It begins to take messages from its source at once.",
  onStop: "A source queue keeps the rest. What a source exchange gets meanwhile is missed.",
  onDelete: "Messages will stay in its source. Its position in a stream is forgotten.",
};

export const UPSTREAM = {
  component: "federation-upstream",
  noun: "upstream",
  uris: { uri: "Broker" },
  uriHint: URI_HINT,
  texts: {},
  keys: [
    { key: "exchange", hint: "The upstream's exchange. The default is the same name." },
    { key: "queue", hint: "The upstream's queue. The default is the same name." },
    { key: "queue-type", hint: "Of a link's queue at the upstream: classic or quorum." },
    { key: "max-hops", type: "number", hint: "How many links a message may cross." },
    { key: "prefetch-count", type: "number", hint: "The default is 1000." },
    { key: "expires", type: "number", hint: "Of a link's queue at the upstream, in ms." },
    { key: "message-ttl", type: "number", hint: "In a link's queue at the upstream, in ms." },
    ACK_MODE,
    RECONNECT,
  ],
  onStart: "Its links connect at once.",
  onStop: "Messages then wait at the upstream.",
  onDelete:
    "Its links end. An exchange's link deletes its queue at the upstream, with the messages in it.",
};

export const parameterRoute = ({ component }, vhost, name) =>
  path`parameters/${component}/${vhost}/${name}`;

/** The query goes too, since it may hold a key's passphrase. */
export const withoutLogin = (uri) => uri.replace(/\/\/.*@/s, "//").replace(/\?.*/s, "");

/** An old URI holds a password, so the form shows only the rest of it. */
function uriField(kind, [key, label], old) {
  if (!old) return text(key, label, { value: kind.defaultUri, required: true, hint: kind.uriHint });
  const placeholder = [old.value[key]].flat().map(withoutLogin).join(", ");
  return text(key, label, { placeholder, hint: "Leave it empty to keep the present one." });
}

export function askToDefine(app, kind, vhosts, old) {
  const [uris, texts] = [Object.entries(kind.uris), Object.entries(kind.texts)];
  const isFurther = ([key]) => !(key in kind.uris || key in kind.texts);
  const further = Object.fromEntries(Object.entries(old?.value ?? {}).filter(isFurther));
  const textField = ([key, label]) => text(key, label, { value: old?.value[key] });
  const valueOf = (values) => ({
    ...Object.fromEntries(uris.map(([key]) => [key, uriOf(values, key) || old.value[key]])),
    ...Object.fromEntries(texts.map(([key]) => [key, values[key] || undefined])),
    ...values.further,
  });
  ask(app, {
    title: old ? `Edit ${old.name}` : `Add ${kind.noun}`,
    fields: [
      !old && text("name", "Name", { required: true }),
      choice("vhost", "Virtual host", vhosts, { value: "/" }),
      ...uris.flatMap((uri, at) => [uriField(kind, uri, old), texts[at] && textField(texts[at])]),
      entries("further", "Further keys", { keys: kind.keys, value: further }),
    ],
    verb: "Save",
    async review(values) {
      const value = valueOf(values);
      const mode = value["ack-mode"];
      return [
        !old && nameWarnings(values.name),
        texts.map(([key]) => nameWarnings(value[key] ?? "", "queue")),
        ["on-publish", "no-ack"].includes(mode) && `With ${mode}, a failure loses messages.`,
        await localWarnings(values.vhost, value),
      ];
    },
    async submit(values) {
      const name = values.name ?? old.name;
      const body = { value: valueOf(values) };
      await (old ? update : create)(parameterRoute(kind, values.vhost, name), body);
      return `Saved ${name}.`;
    },
  });
}

/** To the API, a bare amqp:// is the default virtual host, whichever one the shovel is in. */
const ownUri = (vhost) => `${HERE}/${encodeURIComponent(vhost)}`;
const uriOf = (values, key) => (values[key] === HERE ? ownUri(values.vhost) : values[key]);

/** Only the ends in this virtual host can be looked at. */
async function localWarnings(vhost, value) {
  const look = async (side) => {
    const name = value[`${side}-uri`] === ownUri(vhost) && value[`${side}-queue`];
    const found = name && (await find(path`queues/${vhost}/${name}`));
    return [found, found === null && `There is no queue ${name}, so the shovel will declare it.`];
  };
  const [[source, noSource], [target, noTarget]] = await Promise.all([look("src"), look("dest")]);
  const capacity = source?.leader && target && (await capacityFor(source, target.name));
  return [noSource, noTarget, capacity?.warnings];
}
