// What depends on a queue or an exchange, and what a queue's limits would do to more messages.

import { get, path } from "../core/api.js";
import { listed } from "../core/format.js";

export const named = ({ names, count: total }) => listed(names, { most: 10, total });

/** `kind` is "queue" or "exchange". Returns warnings about taking it, or its routes, away. */
export async function dependents(kind, vhost, name) {
  const [usage, shovels] = await Promise.all([
    get(`${kind}s/${path`${vhost}/${name}`}/usage`),
    get(path`shovels/${vhost}`),
  ]);
  const { dead_letter_sources: sources, alternate_of: primaries } = usage;
  const isEnd = (shovel, end) => shovel[`${end}_${kind}`] === name && isLocal(shovel[`${end}_uri`]);
  const users = shovels.filter((each) => isEnd(each, "src") || isEnd(each, "dest"));
  return [
    sources.count > 0 && `The dead letters of ${named(sources)} go to ${name}.`,
    primaries?.count > 0 && `${name} takes the unroutable messages of ${named(primaries)}.`,
    users.length > 0 && `Shovels use ${name}: ${listed(users.map((each) => each.name))}.`,
  ];
}

/** Whether a bridge's URI has no host, and so means this cluster. */
export const isLocal = (uri) => /^amqps?:\/\/([^/]*@)?(\/|$)/.test(uri);

/** `source` is a queue, of whose ready messages at most `most` would go to the queue `name`. */
export function capacityFor(source, name, most = Infinity) {
  const messages = Math.min(source.messages_ready, most);
  const bytes = Math.round((source.message_bytes_ready * messages) / source.messages_ready) || 0;
  return get(path`queues/${source.vhost}/${name}/capacity`, { messages, bytes });
}
