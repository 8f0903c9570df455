"""Problems in the formats of SOL-ExecBench and flashinfer-bench: a definition and its workloads in, a solution out."""
