"""The statistics: formulas on counts and sums, with no I/O and no knowledge of the protocol.

==================  ===========================================================================
`tables`            Pearson's statistic, Yates' correction, Cochran's rule, Cramér's V
`cellwise`          Residuals, the Cressie-Read statistics and Fisher's test
`effects`           Odds ratio, risk ratio and risk difference, with intervals
`mantel_haenszel`   The Cochran-Mantel-Haenszel test, the common odds ratio, Breslow and Day's test
`sparse_strata`     When the p-values of those two tests can be trusted
`means`             Means, Welch's tests and standardised differences
`log_log`           The interval of a Kaplan-Meier estimate
`range_terms`       A number within its range, as terms that noise can hide
`noisy_estimates`   Shares, means, SDs and standardised differences from noisy sums
`noisy_means`       The test of equal means from those
`montecarlo`        P-values by simulation, for sparse tables
`fdr`               Multiple testing: Benjamini-Hochberg, Holm and SAFFRON
`sketch`            The orthonormal sketch of method "sketch"
`stable`            The stable projection of method "paper"
`accuracy`          The error of both, and the encoding size for a wanted error
`sketch_drift`      What dropouts do to a sketch
`randomness`        The public random numbers behind both projections
`identifiability`   Whether a statistic and its marginals give the table away
`weights`           Clients' weights in federated training
==================  ===========================================================================

Clients import `tables`, `randomness`, `sketch` and `stable`, so those stay free of SciPy.
"""
