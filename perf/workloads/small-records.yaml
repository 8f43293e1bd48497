name: 100-byte records with keys
topics: 1
partitionsPerTopic: 16
messageSize: 100
keyDistributor: KEY_ROUND_ROBIN
producersPerTopic: 1
subscriptionsPerTopic: 0
producerRate: 0
warmupDurationMinutes: 1
testDurationMinutes: 1
