//! Real Redis servers and faulty links for tests and benchmarks.
