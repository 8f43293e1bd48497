name: 100 producers, keyed, on 288 partitions
topics: 1
partitionsPerTopic: 288
messageSize: 1024
keyDistributor: RANDOM_NANO
producersPerTopic: 100
subscriptionsPerTopic: 0
producerRate: 0
warmupDurationMinutes: 1
testDurationMinutes: 1
