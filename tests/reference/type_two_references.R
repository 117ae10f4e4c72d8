# Writes type_two_references.json, with car's type II tests and estimates of an ED50.
# Run it in this folder.
library(survival)
tests <- function(table, pvalues = table[[ncol(table)]]) {
  as.list(na.omit(setNames(pvalues, rownames(table))))
}
wald <- function(fit) tests(car::Anova(fit, test.statistic = "Wald"))
# The test of a term from the model-based covariance, with a robust covariance for its variance.
robust <- function(fit, term, interaction, test) {
  rows <- diag(length(coef(fit)))
  assigned <- attr(terms(fit), "term.labels")[pmax(attr(model.matrix(fit), "assign"), 1)]
  assigned[1] <- "Intercept"
  both <- rows[assigned %in% c(term, interaction), , drop = FALSE]
  higher <- rows[assigned == interaction, , drop = FALSE]
  test(t(car:::ConjComp(t(higher), t(both), vcov(fit))))
}
chicks <- lm(weight ~ Diet * Time, ChickWeight)
clustered <- function(constraints) {
  covariance <- clubSandwich::vcovCR(chicks, ChickWeight$Chick, "CR2")
  clubSandwich::Wald_test(chicks, constraints, covariance, test = "HTZ")$p_val
}
mixed <- lme4::lmer(weight ~ Diet * Time + (1 | Chick), ChickWeight)
housing <- MASS::housing
classes <- nnet::multinom(Sat ~ Type * Cont, housing, Freq, reltol = 1e-14, trace = FALSE)
class_test <- function(term) {
  names <- rownames(vcov(classes))
  rows <- diag(length(names))
  higher <- grepl("Type.*Cont", names)
  both <- rows[grepl(term, names), ]
  constraints <- t(car:::ConjComp(t(rows[higher, ]), t(both), vcov(classes)))
  values <- constraints %*% c(t(coef(classes)))
  wald <- t(values) %*% solve(constraints %*% vcov(classes) %*% t(constraints), values)
  pchisq(c(wald), nrow(constraints), lower.tail = FALSE)
}
menarche <- glm(cbind(Menarche, Total - Menarche) ~ Age, binomial, MASS::menarche, epsilon = 1e-12)
doses <- MASS::dose.p(menarche, p = c(0.5, 0.9))
cars <- lm(mpg ~ wt + I(wt^2), mtcars)
turning <- car::deltaMethod(cars, "-b1 / (2 * b2)", parameterNames = c("b0", "b1", "b2"))

jsonlite::write_json(
  list(
    warpbreaks = tests(car::Anova(lm(breaks ~ wool * tension, warpbreaks))),
    three_way = tests(car::Anova(lm(Days ~ Eth * Sex * Lrn, MASS::quine))),
    empty_cell = tests(car::Anova(lm(Days ~ Age * Lrn, MASS::quine))),
    slopes = tests(car::Anova(lm(Hwt ~ Sex * Bwt, MASS::cats))),
    numbers = tests(car::Anova(lm(mpg ~ wt * hp + qsec, mtcars))),
    nested = tests(car::Anova(lm(Days ~ Sex / Lrn, MASS::quine))),
    poisson = wald(glm(Days ~ Sex * Age + Eth, poisson, MASS::quine, epsilon = 1e-12)),
    logit = wald(glm(low ~ smoke * lwt, binomial, MASS::birthwt, epsilon = 1e-12)),
    coxph = wald(coxph(Surv(time, status) ~ celltype * karno, veteran)),
    mixed = tests(car::Anova(mixed), car::Anova(mixed)$Chisq),
    clustered = list(
      Diet = robust(chicks, "Diet", "Diet:Time", clustered),
      Time = robust(chicks, "Time", "Diet:Time", clustered)
    ),
    multinomial = list(Type = class_test("Type"), Cont = class_test("Cont")),
    doses = list(values = c(doses), errors = c(attr(doses, "SE"))),
    turning = list(values = turning$Estimate, errors = turning$SE)
  ),
  "type_two_references.json",
  auto_unbox = TRUE, digits = I(10), pretty = TRUE
)
