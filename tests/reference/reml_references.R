# Writes reml_references.json. Run from this folder: Rscript reml_references.R
suppressMessages(library(lmerTest))

described <- function(fit) {
  spreads <- as.data.frame(VarCorr(fit))
  table <- coef(summary(fit))
  tests <- anova(fit, type = 2)
  ml <- refitML(fit)
  list(
    params = unname(table[, 1]), bse = unname(table[, 2]), df = unname(table[, 3]),
    sd = sort(spreads$sdcor[is.na(spreads$var2) & spreads$grp != "Residual"]), sigma = sigma(fit),
    f = tests$"F value", df_denom = tests$DenDF, pvalue = tests$"Pr(>F)",
    llf = as.numeric(logLik(ml)), aic = AIC(ml), bic = BIC(ml)
  )
}
control <- lmerControl("bobyqa", optCtrl = list(rhoend = 1e-10))
linear <- function(formula, data) described(lmer(formula, data, control = control))

growth <- as.data.frame(nlme::Orthodont)
found <- list(
  split_plot = linear(Y ~ V + N + (1 | B / V), MASS::oats),
  unbalanced = linear(Y ~ V + N + (1 | B / V), MASS::oats[seq_len(72) %% 7 != 0, ]),
  intercepts = linear(distance ~ age + Sex + (1 | Subject), growth),
  slopes = linear(distance ~ age * Sex + (age | Subject), growth),
  uncorrelated = linear(Reaction ~ Days + (Days || Subject), sleepstudy),
  crossed = linear(diameter ~ (1 | plate) + (1 | sample), Penicillin),
  factor_slopes = linear(score ~ Machine + (0 + Machine | Worker), nlme::Machines),
  zero = linear(Yield ~ (1 | Batch), Dyestuff2),
  litters = linear(weight ~ Treatment + sex + Lsize + (1 | Litter),
    transform(nlme::RatPupWeight, Treatment = as.character(Treatment), sex = as.character(sex))),
  zero_profile = confint(lmer(Yield ~ (1 | Batch), Dyestuff2), 1, quiet = TRUE)[2],
  weighted = described(lmer(distance ~ age + Sex + (1 | Subject), growth, weights = age, control = control))
)
jsonlite::write_json(found, "reml_references.json", digits = I(8), auto_unbox = TRUE)
