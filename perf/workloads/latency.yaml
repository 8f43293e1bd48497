name: 10,000 records a second, end to end
topics: 1
partitionsPerTopic: 16
messageSize: 1024
producersPerTopic: 1
subscriptionsPerTopic: 1
consumerPerSubscription: 1
producerRate: 10000
warmupDurationMinutes: 1
testDurationMinutes: 1
