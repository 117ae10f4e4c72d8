# Writes quasi_references.json: simulated data, and glm's fits with Pearson's dispersion.
# Run it in this folder: Rscript quasi_references.R
library(jsonlite)
set.seed(29)
n <- 60
d <- data.frame(x = round(rnorm(n), 3), z = round(runif(n), 3), g = sample(c("a", "b", "c"), n, TRUE),
                n = sample(4:30, n, TRUE), w = round(runif(n, 0.5, 4), 2))
eta <- 0.5 * d$x + 0.4 * (d$g == "b")
d$amount <- round(rpois(n, exp(eta)) * rexp(n) * 50, 2)
d$share <- round(rbeta(n, 2 * plogis(eta), 2 * plogis(-eta)), 1)
d$k <- rbinom(n, d$n, d$share)
d$event <- rbinom(n, 1, plogis(eta))
d$cost <- signif(exp(eta + rnorm(n, 0, 1.3)), 5)

described <- function(formula, family, weights = rep(1, n)) {
  environment(formula) <- environment()
  fit <- glm(formula, family, d, weights, control = glm.control(1e-14, 200))
  smaller <- update(fit, . ~ . - g)
  table <- unname(coef(summary(fit))); phi <- summary(fit)$dispersion
  list(params = table[, 1], bse = table[, 2], pvalues = table[, 4], dispersion = phi, df = fit$df.residual,
       nested = anova(smaller, fit, test = "F")[2, "Pr(>F)"],
       pearson = unname(residuals(fit, "pearson")[1:5]) / sqrt(phi),
       deviance = unname(residuals(fit, "deviance")[1:5]) / sqrt(phi))
}
fits <- list(
  amount = described(amount ~ g + x, quasipoisson),
  offset = described(amount ~ g + x + offset(log(w)), quasipoisson),
  precision = described(amount ~ g + x, quasipoisson, d$w),
  share = described(share ~ g + x, quasibinomial),
  weighted = described(share ~ g + x, quasibinomial, d$w),
  event = described(event ~ g + x, quasibinomial),
  trials = described(cbind(k, n - k) ~ g + x, quasibinomial),
  fractions = described(cbind(k / 3, n - k / 3) ~ g + x, quasibinomial),
  gamma = described(cost ~ g + x, Gamma("log")),
  gamma_precision = described(cost ~ g + x, Gamma("log"), d$w)
)
write_json(list(data = as.list(d), fits = fits), "quasi_references.json", digits = 10, auto_unbox = TRUE)
