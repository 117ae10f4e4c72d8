# Writes mixed_references.json. Run from this folder: Rscript mixed_references.R
suppressMessages({
  library(lme4)
  library(ordinal)
  library(survival)
})

described <- function(fit) {
  spreads <- as.data.frame(VarCorr(fit))
  levels <- as.data.frame(ranef(fit))
  list(
    params = unname(fixef(fit)), bse = unname(sqrt(diag(as.matrix(vcov(fit))))),
    llf = as.numeric(logLik(fit)),
    sd = sort(spreads$sdcor[is.na(spreads$var2) & spreads$grp != "Residual"]),
    effects = sort(levels$condval)
  )
}
linear <- function(formula, data) {
  fit <- lmer(formula, data, REML = FALSE, control = lmerControl("bobyqa"))
  c(described(fit), list(fitted = unname(head(fitted(fit), 20))))
}
general <- function(formula, data, family, nodes) {
  control <- glmerControl("bobyqa", tolPwrss = 1e-11)
  fit <- glmer(formula, data, family, nAGQ = nodes, control = control)
  found <- described(fit)
  # With more than one node lme4 leaves out the saturated model's log-likelihood.
  y <- getME(fit, "y")
  n <- weights(fit)
  saturated <- if (family()$family == "poisson") dpois(y, y, TRUE) else dbinom(round(y * n), n, y, TRUE)
  found$llf <- found$llf + (nodes > 1) * sum(saturated)
  found
}
ordered <- function(formula, data, nodes) {
  fit <- clmm(formula, data = data, nAGQ = nodes)
  slopes <- names(fit$beta)
  list(
    params = unname(fit$beta), bse = unname(sqrt(diag(vcov(fit)))[slopes]),
    llf = as.numeric(logLik(fit)), sd = sort(unname(sqrt(unlist(VarCorr(fit)))))
  )
}

herds <- cbind(incidence, size - incidence) ~ period + (1 | herd)
epil <- MASS::epil
bacteria <- transform(MASS::bacteria, y = y == "y")
slopes <- lmer(Reaction ~ Days + (Days | Subject), sleepstudy, REML = FALSE)
found <- list(
  intercepts = linear(Reaction ~ Days + (1 | Subject), sleepstudy),
  slopes = linear(Reaction ~ Days + (1 + Days | Subject), sleepstudy),
  uncorrelated = linear(Reaction ~ Days + (1 + Days || Subject), sleepstudy),
  nested = linear(strength ~ (1 | batch / cask), Pastes),
  crossed = linear(diameter ~ (1 | plate) + (1 | sample), Penicillin),
  factor_slopes = linear(score ~ Machine + (0 + Machine | Worker), nlme::Machines),
  zero = linear(Yield ~ (1 | Batch), Dyestuff2),
  herds = general(herds, cbpp, binomial, 25),
  binary = general(y ~ week + (1 | ID), bacteria, binomial, 25),
  counts = general(y ~ lbase + V4 + (1 | subject), epil, poisson, 25),
  three_factors = general(TICKS ~ factor(YEAR) + (1 | BROOD) + (1 | INDEX) + (1 | LOCATION), grouseticks, poisson, 1),
  crossed_binary = general(I(r2 == "Y") ~ Anger + (1 | id) + (1 | item), VerbAgg, binomial, 1),
  judges = ordered(rating ~ temp + contact + (1 | judge), wine, 25),
  crossed_ordinal = ordered(SURENESS ~ PROD + (1 | RESP) + (1 | PRODID), soup, 1),
  covariance = unname(VarCorr(slopes)$Subject[, ]),
  profile = unname(confint(slopes, 1:3, quiet = TRUE))
)
jsonlite::write_json(found, "mixed_references.json", digits = I(8), auto_unbox = TRUE)
