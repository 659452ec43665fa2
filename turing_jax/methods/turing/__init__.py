"""The paper's method, and only that. Algorithm 1 is, in this order:

1. train `network.Turing` on its `loss` (Eq. 5);
2. give each head its variance, by `laplace.fitting_posteriors` over the training set;
3. weight the exits, by `Turing.fit_holdout` on unlabelled images (Eq. 7 and 8).

Algorithm 2 is `Turing.scores` (Eq. 6).
"""
