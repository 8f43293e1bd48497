// The kafkajs side of clients.py: node client.js ACTION ARGUMENTS_AS_JSON

const { setTimeout: sleep } = require("node:timers/promises");
const { Kafka, Partitioners, logLevel } = require("kafkajs");

const request = JSON.parse(process.argv[3]);
const { topic } = request;
const kafka = new Kafka({ brokers: [request.address], logLevel: logLevel.NOTHING });

async function withProducer(options, work) {
  const producer = kafka.producer({ createPartitioner: Partitioners.DefaultPartitioner, ...options });
  await producer.connect();
  await work(producer);
  await producer.disconnect();
}

const actions = {
  produce: ({ records }) =>
    withProducer({}, (producer) =>
      producer.send({ topic, messages: records.map(([value, headers]) => ({ value, headers })) }),
    ),

  transact: ({ value, commit }) =>
    withProducer({ transactionalId: "writer", idempotent: true, maxInFlightRequests: 1 }, async (producer) => {
      const transaction = await producer.transaction();
      await transaction.send({ topic, messages: [{ value }] });
      await (commit ? transaction.commit() : transaction.abort());
    }),

  async consume({ group, expected, lingerMs }) {
    const consumer = kafka.consumer({ groupId: group, maxWaitTimeInMs: 100 });
    const received = [];
    await consumer.connect();
    await consumer.subscribe({ topic, fromBeginning: true });
    await consumer.run({
      eachMessage: async ({ message }) => received.push([Number(message.offset), String(message.value)]),
    });
    const deadline = Date.now() + 30_000;
    while (received.length < expected && Date.now() < deadline) await sleep(20);
    await sleep(lingerMs);
    await consumer.disconnect();
    console.log(JSON.stringify(received));
  },
};

actions[process.argv[2]](request);
