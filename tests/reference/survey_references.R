# Writes survey_references.json. Run from this folder: Rscript survey_references.R
suppressMessages({
  library(survey)
  library(survival)
})

described <- function(fit) {
  list(params = unname(coef(fit)), bse = unname(sqrt(diag(vcov(fit)))))
}
glm_of <- function(formula, design, family) {
  fit <- svyglm(formula, design, family = family, control = glm.control(1e-14, 100))
  c(described(fit), list(pvalues = unname(coef(summary(fit))[, 4]), limits = unname(confint(fit))))
}

# A design laid over flchain, whose creatinine has missing values. The tests derive the same weights.
people <- transform(flchain[flchain$sample.yr < 2000, ], w = 1000 / (age - 45) + 30 * death)
nested <- svydesign(~flc.grp, strata = ~sample.yr, weights = ~w, nest = TRUE, data = people)
rows <- svydesign(~1, weights = ~w, data = people)
cars <- transform(mtcars, w = wt^2)
layers <- svydesign(~1, strata = ~cyl, weights = ~w, data = cars)
groups <- svydesign(~age, weights = ~w, data = people)
lung <- transform(lung[!is.na(lung$inst), ], w = age / 10 + ph.karno %in% 90)
centres <- svydesign(~inst, weights = ~w, data = lung)
patients <- svydesign(~1, strata = ~sex, weights = ~w, data = lung)

found <- list(
  nested = glm_of(death ~ sex + creatinine + age, nested, quasibinomial()),
  rows = glm_of(death ~ sex + creatinine + age, rows, quasibinomial()),
  stratified = glm_of(mpg ~ hp + am, layers, gaussian()),
  clustered = glm_of(flc.grp ~ kappa + sex, groups, quasipoisson()),
  cox_clustered = described(svycoxph(Surv(time, status) ~ age + ph.ecog, centres)),
  cox_stratified = described(svycoxph(Surv(time, status) ~ age + wt.loss + strata(sex), patients))
)
jsonlite::write_json(found, "survey_references.json", digits = I(11), auto_unbox = TRUE)
