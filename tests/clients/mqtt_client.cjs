// Usage: node mqtt_client.cjs HOST. Prints what a persistent session got while it was away.
const mqtt = require("mqtt");

async function exchange(url, protocolVersion) {
  const topic = `js/${url.slice(0, 2)}/${protocolVersion}`;
  const protocolId = protocolVersion === 3 ? "MQIsdp" : "MQTT";
  const plain = { protocolVersion, protocolId, reconnectPeriod: 0 };
  const properties = { sessionExpiryInterval: 60, topicAliasMaximum: 2 };
  const lasting = { ...plain, clientId: topic, clean: false, properties };
  const first = await mqtt.connectAsync(url, lasting);
  await first.subscribeAsync(topic, { qos: 2 });
  await first.endAsync();

  const sender = await mqtt.connectAsync(url, plain);
  for (const qos of [1, 2]) await sender.publishAsync(topic, `é${qos}`, { qos });
  await sender.endAsync();

  const got = [], second = mqtt.connect(url, lasting);
  await new Promise((done) =>
    second.on("message", (_, body, { qos }) => got.push(`${body} at ${qos}`) === 2 && done()));
  await second.endAsync();
  return got;
}

const urls = [`mqtt://${process.argv[2]}`, `ws://${process.argv[2]}:15675/ws`];
Promise.all(urls.flatMap((url) => [3, 4, 5].map((version) => exchange(url, version))))
  .then((results) => console.log(JSON.stringify(results)));
