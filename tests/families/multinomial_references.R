# Writes multinomial_references.json: simulated choices, and the fits of nnet::multinom.
# Run it in this folder: Rscript multinomial_references.R
suppressMessages({library(jsonlite); library(nnet)})
set.seed(29)
n <- 160
d <- data.frame(x = round(rnorm(n), 2), g = sample(c("a", "b", "c"), n, TRUE), w = sample(3, n, TRUE))
utility <- cbind(0, 0.8 * d$x, (d$g == "b") - 0.3, -0.5 * d$x) - log(matrix(rexp(4 * n), n))
d$y <- c("bike", "bus", "car", "train")[max.col(utility)]

described <- function(data, weights = rep(1, n)) {
  fit_of <- function(formula) {
    environment(formula) <- environment()
    multinom(formula, data, weights, Hess = TRUE, reltol = 1e-14, maxit = 1000, trace = FALSE)
  }
  fit <- fit_of(y ~ x + g)
  mean_at <- function(g) unname(colSums(weights * predict(fit, data.frame(x = data$x, g), "probs")) / sum(weights))
  list(names = rownames(vcov(fit)), params = c(t(coef(fit))), bse = unname(sqrt(diag(vcov(fit)))),
       llf = c(logLik(fit)), aic = AIC(fit), probabilities = unname(fitted(fit)[1:3, ]),
       nested = anova(fit_of(y ~ x), fit)[2, "Pr(Chi)"], b_less_a = mean_at("b") - mean_at("a"))
}
fits <- list(
  plain = described(d),
  weighted = described(d, d$w),
  against_car = described(transform(d, y = relevel(factor(y), "car")))
)
write_json(list(data = as.list(d), fits = fits), "multinomial_references.json", digits = 8, auto_unbox = TRUE)
