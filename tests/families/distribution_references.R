# Writes distribution_references.json: simulated data, and R's fits of the Tweedie, beta, t, extreme
# value and beta-binomial models. Run it in this folder: Rscript distribution_references.R
library(jsonlite); library(mgcv); library(glmmTMB); library(evd)
set.seed(29)
n <- 400
d <- data.frame(x = round(rnorm(n), 3), z = round(runif(n), 3), g = sample(c("a", "b", "c"), n, TRUE),
                site = rep(1:20, n / 20), trials = sample(2:40, n, TRUE))
eta <- 0.5 * d$x + 0.4 * (d$g == "b") + rnorm(20, sd = 0.3)[d$site]
p <- plogis(eta - 0.5); precision <- exp(2.5 - d$z)
d$cost <- signif(rTweedie(50 * exp(eta), p = 1.6, phi = 8), 6)
d$share <- signif(rbeta(n, p * precision, (1 - p) * precision), 6)
d$hits <- rbinom(n, d$trials, rbeta(n, p * precision, (1 - p) * precision))
d$level <- round(10 + 3 * eta + exp(d$z) * rt(n, 3), 4)
d$peak <- round(rgev(n, 20 + 2 * eta, 2, 0.15), 4)
d$low <- round(rgev(n, eta, 1, -0.25), 4)

# Each gives the parameters in our order and on our scales, with the location's standard errors.
tmb <- function(formula, family, others, ...) {
  fit <- glmmTMB(formula, d, family, ...)
  location <- summary(fit)$coefficients$cond
  list(llf = as.numeric(logLik(fit)), bse = unname(location[, 2]),
       params = unname(c(location[, 1], others(fixef(fit)$disp, family_params(fit)))))
}
power <- function(p) qlogis((p - 1.01) / 0.9899)
precise <- function(disp, extra) -disp
# mgcv's ML needs a penalised term, so it gets one that is shrunk to nothing.
gam_fit <- function(formula, family, others) {
  fit <- gam(update(formula, . ~ . + s(z, bs = "re", sp = 1e12)), family, d, method = "ML")
  list(llf = -unname(fit$gcv.ubre), params = unname(c(head(coef(fit), -1), others(fit))))
}
gev <- function(y) {
  fit <- fgev(y, nsloc = d[c("x", "z")], control = list(reltol = 1e-14))
  list(llf = as.numeric(logLik(fit)), bse = unname(fit$std.err[1:3]),
       params = unname(c(fit$estimate[1:3], log(fit$estimate[4]), fit$estimate[5])))
}
fits <- list(
  "cost | x + g ~ tweedie" = gam_fit(cost ~ x + g, tw(),
                                     function(fit) c(log(fit$reml.scale), power(fit$family$getTheta(TRUE)))),
  "cost | x + g ~ tweedie(power=1.5)" = gam_fit(cost ~ x + g, Tweedie(1.5),
                                                function(fit) log(fit$reml.scale)),
  "cost | x | z ~ tweedie" = tmb(cost ~ x, glmmTMB::tweedie(), function(disp, p) c(disp, power(p)), dispformula = ~z),
  "share | x + g ~ beta" = gam_fit(share ~ x + g, betar(),
                                   function(fit) -log(fit$family$getTheta(TRUE))),
  "share | x + g | z ~ beta" = tmb(share ~ x + g, beta_family(), precise, dispformula = ~z),
  "Binomial(hits, trials) | x + g | z ~ betabinomial" =
    tmb(cbind(hits, trials - hits) ~ x + g, betabinomial(), precise, dispformula = ~z),
  "level | x + g | z ~ student" = tmb(level ~ x + g, t_family(), function(disp, df) c(disp, log(df)), dispformula = ~z),
  "peak | x + z ~ gev" = gev(d$peak),
  "low | x + z ~ gev" = gev(d$low)
)
write_json(list(data = as.list(d), fits = fits), "distribution_references.json", digits = 10, auto_unbox = TRUE)
