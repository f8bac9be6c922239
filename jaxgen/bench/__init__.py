"""`jaxgen bench`: throughput workloads, and their share of the device's measured roofline."""
