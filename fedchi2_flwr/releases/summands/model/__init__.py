"""A regression model, fitted by Newton's method while every sum stays sealed.

The information matrix of a model with categorical columns is every two-way table of them, so it is
never opened. The keepers solve for each step under seal, and open only that step, rounded.

======================  =========================================================================
`specification`         The model, as a plan holds it.
`estimates`             What comes of it: a fit, or the reason why there is none.
`design`                Its columns.
`close_counts`          Whether its numbers of records and events would give a small count.
`hidden_size`           The coins and weights that then hide them.
`site_sums`             What a site adds up, at first and in each step.
`cox_sums`              The same for Cox's model.
`risk_sets`             Its sums over risk sets, with Efron's ties.
`first_look`            The first stage: which columns the model has, and their scale.
`count_checks`          That stage's checks for small counts.
`counted_tables`        What a site counts for those.
`sameness`              Their exact test of whether some records all have one number.
`newton`                The steps.
`support`               The check that no coefficient rests on a few records.
`dealing`               How a site deals its records into that check's lots.
`uncertainty`           The last stages: standard errors, and the tests of whole columns.
`diagnostics`           Verdicts on whether those errors can be trusted.
`proportional_hazards`  The test of Cox's assumption.
`model_fit`             The program that takes those in turn.
======================  =========================================================================

`docs/internals/calculator.md` says what each opened number reveals.
"""
