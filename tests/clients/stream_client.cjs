// Publishes and consumes with RabbitMQ's JavaScript stream client, and prints what it saw as JSON.
const rabbit = require("rabbitmq-stream-js-client");

const [hostname, stream] = process.argv.slice(2);
const PLAIN = 1000;
const GZIP = 1;

async function until(condition) {
  const deadline = Date.now() + 20_000;
  while (!condition()) {
    if (Date.now() > deadline) throw new Error(`still false: ${condition}`);
    await new Promise((resolve) => setTimeout(resolve, 20));
  }
}

async function publish(client) {
  const publisher = await client.declarePublisher({ stream, publisherRef: "till" });
  let confirmed = 0;
  publisher.on("publish_confirm", (error, ids) => (confirmed += error ? 0 : ids.length));
  for (let number = 0; number < PLAIN; number++) {
    await publisher.send(Buffer.from(`${number}`), {
      messageProperties: { messageId: `m${number}` },
      applicationProperties: { shop: "north" },
    });
  }
  await until(() => confirmed === PLAIN);
  // This client would send sub-entries under its last id again, so they need a nameless publisher.
  const packer = await client.declarePublisher({ stream });
  await packer.sendSubEntries(["a", "b"].map((text) => ({ content: Buffer.from(text) })), GZIP);
  return publisher.getLastPublishingId();
}

async function consume(client, count) {
  const got = [];
  const options = { stream, offset: rabbit.Offset.first(), consumerRef: "audit", singleActive: true };
  const consumer = await client.declareConsumer(options, (message) => got.push(message));
  await until(() => got.length === count);
  await consumer.storeOffset(7n);
  return { got, stored: await consumer.queryOffset() };
}

async function usePartitions(client) {
  const superStream = `${stream}.big`;
  await client.createSuperStream({ streamName: superStream });
  const got = [];
  await client.declareSuperStreamConsumer({ superStream }, (message) => got.push(`${message.content}`));
  const publisher = await client.declareSuperStreamPublisher({ superStream }, (key) => key);
  for (const key of "abcdef") await publisher.send(Buffer.from(key), {});
  await until(() => got.length === 6);
  return got.sort().join("");
}

async function main() {
  const login = { username: "guest", password: "guest", vhost: "/" };
  const client = await rabbit.connect({ hostname, port: 5552, ...login });
  const sequence = await publish(client);
  const { got, stored } = await consume(client, 1 + PLAIN + 2);
  const { messageProperties, applicationProperties } = got[0];
  console.log(
    JSON.stringify({
      bodies: got.map((message) => `${message.content}`),
      first: [messageProperties.contentType, applicationProperties],
      sequence: Number(sequence),
      stored: Number(stored),
      partitioned: await usePartitions(client),
    }),
  );
  await client.close();
}

main().then(() => process.exit(0));
