# Makes validation.json, R's measures of models on rows that they were not fitted to:
#     apt-get install r-cran-{riskregression,rms,proc,sandwich,numderiv,jsonlite}
#     Rscript tests/evaluation/validation.R > tests/evaluation/validation.json
suppressPackageStartupMessages({
  library(survival)
  library(riskRegression)
})
pair <- function(estimate, se) list(estimate = unname(estimate), se = unname(se))
last <- function(fit, covariance = vcov(fit)) {
  k <- length(coef(fit))
  pair(coef(fit)[k], sqrt(covariance[k, k]))
}
robust <- function(fit) last(fit, sandwich::vcovHC(fit, "HC0"))
harrell <- function(...) with(concordance(...), pair(concordance, sqrt(var)))

# The measures at one time. `risk` is that of the first cause.
at_time <- function(rows, risk, time) {
  found <- Score(list(model = risk), Hist(time, status) ~ 1, data = rows, times = time,
    cause = 1, null.model = FALSE, conservative = FALSE)
  curve <- summary(survfit(Surv(time, factor(status)) ~ 1, rows), times = time)
  list(
    auc = with(found$AUC$score, pair(AUC, se)),
    brier = with(found$Brier$score, pair(Brier, se)),
    observed = curve$pstate[2], expected = mean(risk)
  )
}
Hist <- prodlim::Hist

# Recurrence or death, in Rotterdam's node-positive women and then in the German trial.
development <- with(subset(rotterdam, nodes > 0), data.frame(
  time = ifelse(recur == 1, rtime, dtime), status = pmax(recur, death),
  age, size = as.character(size), grade, nodes, hormon
))
external <- with(gbsg, data.frame(
  time = rfstime, status, age, grade, nodes, hormon,
  size = as.character(cut(size, c(0, 20, 50, Inf), c("<=20", "20-50", ">50")))
))
terms <- Surv(time, status) ~ age + size + grade + log(nodes) + hormon
survival_measures <- function(index, risk) c(
  list(
    concordance = harrell(Surv(time, status) ~ index, external, reverse = TRUE),
    calibration_slope = last(coxph(Surv(time, status) ~ index, external))
  ),
  at_time(external, risk, 1825.5)
)
weibull <- survreg(terms, development)
location <- predict(weibull, external, type = "lp")
cox <- coxph(terms, development)

# Diabetes in Pima women, and Boston's house prices from alternate rows.
logistic <- glm(type ~ npreg + glu + bmi + ped + age, binomial, MASS::Pima.tr)
risk <- predict(logistic, MASS::Pima.te, type = "response")
y <- as.numeric(MASS::Pima.te$type == "Yes")
harrells <- rms::val.prob(risk, y, pl = FALSE)
roc <- pROC::roc(y, risk, quiet = TRUE)

odd <- function(table) table[seq(1, nrow(table), 2), ]
even <- function(table) table[seq(2, nrow(table), 2), ]
prices <- transform(even(MASS::Boston),
  mean = predict(lm(medv ~ rm + lstat + ptratio, odd(MASS::Boston)), even(MASS::Boston)))
days <- transform(even(MASS::quine),
  mean = predict(glm(Days ~ Eth + Sex + Age, poisson, odd(MASS::quine)), even(MASS::quine), "response"))
# The same prices, known only to the five thousand dollars and not at all from fifty.
bands <- transform(prices, lower = 5 * floor(medv / 5), upper = ifelse(medv < 50, 5 * floor(medv / 5) + 5, NA))
banded <- survreg(Surv(lower, upper, type = "interval2") ~ mean, bands, dist = "gaussian")
# The sandwich of numerical scores, since survreg's own differs from it for rows in an interval.
scores <- numDeriv::jacobian(function(b) with(bands, {
  below <- function(y) pnorm(ifelse(is.na(y), Inf, y), b[1] + b[2] * mean, exp(b[3]))
  log(below(upper) - below(lower))
}), c(coef(banded), log(banded$scale)))

# Progression before death in mgus2, with times untied by the row's number.
mgus <- with(mgus2, data.frame(
  time = ifelse(pstat == 1, ptime, futime) + id / 2000, status = ifelse(pstat == 1, 1, 2 * death),
  age, sex, mspike
))
mgus <- na.omit(mgus)
multistate <- coxph(Surv(time, factor(status)) ~ age + sex + mspike, odd(mgus), id = seq_along(time))
curves <- summary(survfit(multistate, even(mgus)), times = 120)
incidence <- curves$pstate[1, , 2]
wolbers <- harrell(
  Surv(ifelse(status == 2, 120, pmin(time, 120)), status == 1 & time <= 120) ~ incidence,
  even(mgus), reverse = TRUE
)
# Its error takes the weights as known.
known <- transform(even(mgus), case = status == 1 & time <= 120, odds = qlogis(incidence),
  weight = rttright(Surv(time, status > 0) ~ 1, even(mgus), times = 120))
weighted <- robust(glm(case ~ odds, quasibinomial, known, weight, subset = weight > 0))

cat(jsonlite::toJSON(list(
  weibull = survival_measures(-location / weibull$scale, psurvreg(1825.5, location, weibull$scale)),
  coxph = survival_measures(predict(cox, external), 1 - c(summary(survfit(cox, external), times = 1825.5)$surv)),
  logit = list(
    auc = pair(as.numeric(roc$auc), sqrt(pROC::var(roc))),
    brier = pair(harrells["Brier"], sd((y - risk)^2) / sqrt(length(y))),
    calibration_slope = pair(harrells["Slope"], robust(glm(y ~ qlogis(risk), binomial))$se),
    observed = mean(y), expected = mean(risk)
  ),
  normal = list(
    concordance = harrell(medv ~ mean, prices), calibration_slope = robust(lm(medv ~ mean, prices))
  ),
  poisson = list(
    concordance = harrell(Days ~ mean, days),
    calibration_slope = robust(glm(Days ~ log(mean), poisson, days)),
    observed = mean(days$Days), expected = mean(days$mean)
  ),
  interval = list(calibration_slope = last(banded, crossprod(scores %*% vcov(banded)))),
  causes = c(at_time(even(mgus), incidence, 120), list(concordance = wolbers, calibration_slope = weighted))
), digits = 10, auto_unbox = TRUE), "\n")
