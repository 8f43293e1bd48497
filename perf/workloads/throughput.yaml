name: 1 KiB records on 16 partitions, as fast as they are taken
topics: 1
partitionsPerTopic: 16
messageSize: 1024
producersPerTopic: 4
subscriptionsPerTopic: 0
producerRate: 0
warmupDurationMinutes: 1
testDurationMinutes: 1
