# Writes hurdle_references.json: simulated data, and R's fits of hurdle models.
# Run it in this folder: Rscript hurdle_references.R
library(jsonlite); library(pscl); library(glmmTMB); library(lme4)
set.seed(29)
n <- 400
d <- data.frame(x = round(rnorm(n), 3), z = round(runif(n), 3), g = sample(c("a", "b", "c"), n, TRUE),
                exposure = round(runif(n, 0.5, 3), 2), h = sample(25, n, TRUE), k = sample(12, n, TRUE))
mu <- exp(0.7 + 0.5 * d$x + 0.4 * (d$g == "b") + rnorm(25, sd = 0.4)[d$h])
used <- runif(n) > plogis(-1.2 + 1.5 * d$z - 0.5 * d$x + rnorm(25, sd = 0.8)[d$h] + rnorm(12, sd = 0.6)[d$k])
d$cost <- used * signif(rgamma(n, exp(1 - d$z), scale = 100 * mu / exp(1 - d$z)), 6)
d$visits <- used * rnbinom(n, mu = mu * d$exposure, size = 2)
first <- d[1:5, ]; positive <- d[d$cost > 0, ]

# In our order: the counts, any log alpha, which is -log theta, and the zero part with the other sign.
counts <- function(...) {
  fit <- hurdle(..., data = d, control = hurdle.control(reltol = 1e-15))
  se <- sqrt(diag(vcov(fit))); count <- seq_along(coef(fit, "count"))
  list(llf = as.numeric(logLik(fit)),
       params = unname(c(coef(fit, "count"), if (!is.null(fit$theta)) -log(fit$theta), -coef(fit, "zero"))),
       bse = unname(c(se[count], fit$SE.logtheta, se[-count])), mean = unname(fitted(fit)[1:5]),
       probabilities = unname(predict(fit, type = "prob")[1:5, 1:4]))
}
# glmmTMB's dispersion model is one of the log shape of a gamma, and of the log theta of nbinom2.
tmb <- function(...) {
  fit <- glmmTMB(..., data = d); b <- fixef(fit)
  list(llf = as.numeric(logLik(fit)), params = unname(c(b$cond, -b$disp, b$zi)))
}
two_parts <- function(amount, zero, sigma) {
  list(llf = as.numeric(logLik(amount) + logLik(zero)) - sum(log(positive$cost)),
       params = unname(c(coef(summary(amount))[, 1], log(sigma), coef(summary(zero))[, 1])))
}
amount <- lm(log(cost) ~ x + g, positive); zero <- glm(cost == 0 ~ z + x, binomial, d)
sigma <- sqrt(mean(resid(amount)^2))
lognormal <- two_parts(amount, zero, sigma)
lognormal$mean <- unname((1 - fitted(zero)[1:5]) * exp(predict(amount, first) + sigma^2 / 2))
grouped <- lmer(log(cost) ~ x + (1 | h), positive, REML = FALSE)
fits <- list(
  "visits | x + g | zero = z + x ~ poisson(zero='hurdle')" = counts(visits ~ x + g | z + x),
  "visits | x + offset(log(exposure)) | zero = g + offset(-z) ~ negbin(zero='hurdle')" =
    counts(visits ~ x + offset(log(exposure)) | g + offset(z), dist = "negbin"),
  "visits | x | z | zero = x ~ negbin(zero='hurdle')" =
    tmb(visits ~ x, dispformula = ~z, ziformula = ~x, family = truncated_nbinom2),
  "cost | x + g | z | zero = z + x ~ gamma(zero='hurdle')" =
    tmb(cost ~ x + g, dispformula = ~z, ziformula = ~ z + x, family = ziGamma("log")),
  "cost | x + g | zero = z + x ~ lognormal(zero='hurdle')" = lognormal,
  # One grouping factor is integrated by quadrature, and two by Laplace's approximation.
  "cost | x + (1 | h) | zero = z + (1 | h) ~ lognormal(zero='hurdle')" =
    two_parts(grouped, glmer(cost == 0 ~ z + (1 | h), d, binomial, nAGQ = 15), sigma(grouped)),
  "cost | x + (1 | h) | zero = z + (1 | k) ~ gamma(zero='hurdle')" =
    tmb(cost ~ x + (1 | h), ziformula = ~ z + (1 | k), family = ziGamma("log")),
  "visits | x + (1 | h) | zero = z + (1 | k) ~ negbin(zero='hurdle')" =
    tmb(visits ~ x + (1 | h), ziformula = ~ z + (1 | k), family = truncated_nbinom2)
)
write_json(list(data = as.list(d), fits = fits), "hurdle_references.json", digits = 10, auto_unbox = TRUE)
