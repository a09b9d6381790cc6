//! Simplifications that keep a best solution: dropping choices that have no allowed partner (arc consistency) or that
//! another choice dominates (dead-end elimination), fixing variables with one choice left, and merging a variable into
//! a neighbour that dictates it.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::PairwiseProblem;
use super::budget::StepBudget;
use super::min_plus::fast_min;
use super::network::{CostNetwork, Neighbour, Substitution, is_blocked};

/// The steps that looking for dominance may take in any problem, whatever it finds.
const DOMINANCE_CREDIT: usize = 200_000;

/// The further steps that it earns for each table entry that it removes.
const CREDIT_PER_ENTRY: i64 = 50;

/// Presolving ends after a round that leaves this many tenths of the network or more.
const STALLED_TENTHS: usize = 9;

/// The variable of a presolved network that stands for all that are fixed. It has one choice.
const FIXED_VARIABLE: usize = 0;

/// A follower's other tables grow to its leader's size, so it is merged only if that is at most this many times its
/// own.
const MAX_FOLLOWER_GROWTH: usize = 2;

/// A follower with no more neighbours than this is merged however much it grows.
const MAX_NEIGHBOURS_OF_GROWING_FOLLOWER: usize = 2;

/// For each variable, the choices that it has left, in rising order.
type Domains = Vec<Vec<usize>>;

/// A smaller network and the way back from it.
pub struct Presolved {
    pub network: CostNetwork,
    /// One for each variable of the problem.
    substitutions: Vec<Substitution>,
}

impl Presolved {
    /// The choices in the original problem that choices in the network stand for.
    pub fn original_choices(&self, choices: &[usize]) -> Vec<usize> {
        self.substitutions.iter().map(|substitution| substitution.choices[choices[substitution.variable]]).collect()
    }
}

/// Simplifies until little changes. `None` means that every assignment is forbidden.
pub fn presolve(problem: &PairwiseProblem, budget: &StepBudget) -> Option<Presolved> {
    let mut network = CostNetwork::new(problem);
    let mut substitutions: Vec<Substitution> = (0..network.variable_count())
        .map(|variable| Substitution { variable, choices: (0..network.choice_count(variable)).collect() })
        .collect();
    loop {
        let size_before = network.scan_steps();
        budget.spend(4 * size_before + 500 * network.variable_count());
        let domains = useful_choices(&network, budget)?;
        let merged = merge_followers(&network, &domains);
        network = network.substitute(&merged.substitutions, &merged.sizes);
        for substitution in &mut substitutions {
            let next = &merged.substitutions[substitution.variable];
            let choices = next.choices.iter().map(|&choice| substitution.choices[choice]).collect();
            *substitution = Substitution { variable: next.variable, choices };
        }
        if network.scan_steps() * 10 >= size_before * STALLED_TENTHS || budget.left() == 0 {
            tracing::debug!(
                variables_left = network.variable_count() - 1,
                tables_left = network.tables.len(),
                steps = budget.spent(),
                "presolved",
            );
            return Some(Presolved { network, substitutions });
        }
    }
}

/// The choices of each variable that are neither impossible nor dominated; `None` if some variable has none. A variable
/// is looked at again whenever a neighbour loses a choice.
fn useful_choices(network: &CostNetwork, budget: &StepBudget) -> Option<Domains> {
    let variables = network.variable_count();
    let mut domains: Domains = Vec::with_capacity(variables);
    for costs in &network.costs {
        domains.push((0..costs.len()).filter(|&choice| !is_blocked(costs[choice])).collect());
    }
    let mut queue: VecDeque<usize> = (0..variables).collect();
    let mut is_queued = vec![true; variables];
    let mut visits = vec![0_u32; variables];
    // Looking for dominance must pay its way: it starts with some credit and earns more by the entries it removes.
    let mut credit = (network.scan_steps() + DOMINANCE_CREDIT) as i64;

    while let Some(variable) = queue.pop_front() {
        is_queued[variable] = false;
        visits[variable] += 1;
        let neighbours = &network.neighbours[variable];
        let mut domain = std::mem::take(&mut domains[variable]);
        let size_before = domain.len();
        budget.spend(50 + 8 * size_before * neighbours.len());
        domain.retain(|&choice| {
            neighbours.iter().all(|neighbour| allowed_partners(network, &domains, neighbour, choice).next().is_some())
        });

        // A variable that keeps coming back is tested for dominance ever more seldom.
        if domain.len() > 1 && visits[variable].is_power_of_two() && credit > 0 {
            let supported = domain.len();
            let spent_before = budget.spent();
            DominanceTest { network, domains: &domains, budget, variable }.drop_dominated(&mut domain);
            let partners: usize = neighbours.iter().map(|neighbour| domains[neighbour.variable].len()).sum();
            let entries_removed = (supported - domain.len()) * partners;
            credit += CREDIT_PER_ENTRY * entries_removed as i64 - (budget.spent() - spent_before) as i64;
        }

        if domain.is_empty() {
            tracing::debug!("a variable has no allowed choice, so every assignment is forbidden");
            return None;
        }
        if domain.len() < size_before {
            for neighbour in neighbours {
                if !is_queued[neighbour.variable] {
                    is_queued[neighbour.variable] = true;
                    queue.push_back(neighbour.variable);
                }
            }
        }
        domains[variable] = domain;
    }
    Some(domains)
}

/// The neighbour's choices that are not forbidden together with the viewer's `choice`.
fn allowed_partners(
    network: &CostNetwork,
    domains: &Domains,
    neighbour: &Neighbour,
    choice: usize,
) -> impl Iterator<Item = usize> {
    let partners = domains[neighbour.variable].iter().copied();
    partners.filter(move |&partner| !is_blocked(network.pair_cost(neighbour, choice, partner)))
}

/// Compares the choices of one variable, given the domains of its neighbours.
struct DominanceTest<'a> {
    network: &'a CostNetwork,
    domains: &'a Domains,
    budget: &'a StepBudget,
    variable: usize,
}

/// The choice of a neighbour that suits a given choice best, and the cost of the pair.
struct BestPartner {
    choice: usize,
    cost: f64,
}

impl DominanceTest<'_> {
    /// Drops each choice that some other beats whatever the neighbours choose, without holding more memory.
    fn drop_dominated(&self, domain: &mut Vec<usize>) {
        let costs = &self.network.costs[self.variable];
        let neighbours = &self.network.neighbours[self.variable];
        let mut partners = Vec::with_capacity(neighbours.len());
        for position in (0..domain.len()).rev() {
            let choice = domain[position];
            partners.clear();
            for neighbour in neighbours {
                self.budget.spend(2 * self.domains[neighbour.variable].len() + 3 * domain.len());
                partners.push(self.best_partner(neighbour, choice));
            }
            let best_case = costs[choice] + partners.iter().map(|partner| partner.cost).sum::<f64>();

            let is_dominated = domain.iter().any(|&rival| {
                // Most rivals already lose against the partners that suit this choice best, which is quick to see.
                rival != choice
                    && wins(best_case - costs[rival] - self.cost_with(rival, &partners), rival, choice)
                    && !self.holds_more(rival, choice)
                    && wins(self.least_saving(rival, choice), rival, choice)
            });
            if is_dominated {
                domain.remove(position);
            }
        }
    }

    fn best_partner(&self, neighbour: &Neighbour, choice: usize) -> BestPartner {
        let mut best = BestPartner { choice: 0, cost: f64::INFINITY };
        for &partner in &self.domains[neighbour.variable] {
            let cost = self.network.pair_cost(neighbour, choice, partner);
            if cost < best.cost {
                best = BestPartner { choice: partner, cost };
            }
        }
        best
    }

    /// What `choice` costs in the variable's tables when the neighbours choose `partners`.
    fn cost_with(&self, choice: usize, partners: &[BestPartner]) -> f64 {
        let pairs = self.network.neighbours[self.variable].iter().zip(partners);
        pairs.map(|(neighbour, partner)| self.network.pair_cost(neighbour, choice, partner.choice)).sum()
    }

    /// Whether `rival` ever holds more memory than `choice`.
    fn holds_more(&self, rival: usize, choice: usize) -> bool {
        self.network.usages[self.variable].iter().any(|usage| usage.bytes[rival] > usage.bytes[choice])
    }

    /// The least that going from `choice` to `rival` saves, over all that the neighbours may choose with `choice`.
    fn least_saving(&self, rival: usize, choice: usize) -> f64 {
        let network = self.network;
        let mut in_tables = 0.0;
        for neighbour in &network.neighbours[self.variable] {
            let partners = &self.domains[neighbour.variable];
            self.budget.spend(2 * partners.len());
            let mut least = f64::INFINITY;
            for &partner in partners {
                let cost = network.pair_cost(neighbour, choice, partner);
                if !is_blocked(cost) {
                    least = fast_min(least, cost - network.pair_cost(neighbour, rival, partner));
                }
            }
            in_tables += least;
        }
        let costs = &network.costs[self.variable];
        costs[choice] - costs[rival] + in_tables
    }
}

/// Whether `rival` is to be preferred if it saves so much. On a tie the lower index stays.
fn wins(saving: f64, rival: usize, choice: usize) -> bool {
    saving > 0.0 || (saving == 0.0 && rival < choice)
}

/// The arguments of [`CostNetwork::substitute`].
struct MergedVariables {
    substitutions: Vec<Substitution>,
    sizes: Vec<usize>,
}

/// Maps every variable to [`FIXED_VARIABLE`], to the leader that dictates it, or to itself with its domain only.
fn merge_followers(network: &CostNetwork, domains: &Domains) -> MergedVariables {
    // Wide variables lead first, since only a variable with at least as many choices can dictate another.
    let mut order: Vec<usize> = (0..network.variable_count()).collect();
    order.sort_by_key(|&variable| Reverse(domains[variable].len()));

    // Until all leaders are known, a substitution names its leader by its old number. A fixed variable names itself.
    let mut substitutions: Vec<Option<Substitution>> = vec![None; network.variable_count()];
    let mut leaders = Vec::new();
    for variable in order {
        if substitutions[variable].is_some() {
            continue;
        }
        substitutions[variable] = Some(Substitution { variable, choices: domains[variable].clone() });
        if domains[variable].len() != 1 {
            leaders.push(variable);
            claim_followers(network, domains, variable, &mut substitutions);
        }
    }

    // The leaders keep their order, after the fixed variable.
    leaders.sort_unstable();
    let mut sizes = vec![1];
    sizes.extend(leaders.iter().map(|&leader| domains[leader].len()));
    let mut substitutions: Vec<Substitution> = substitutions.into_iter().flatten().collect();
    for substitution in &mut substitutions {
        substitution.variable = leaders.binary_search(&substitution.variable).map_or(FIXED_VARIABLE, |index| index + 1);
    }
    MergedVariables { substitutions, sizes }
}

/// Gives a substitution to each unclaimed variable that `leader` dictates, directly or through other followers.
fn claim_followers(
    network: &CostNetwork,
    domains: &Domains,
    leader: usize,
    substitutions: &mut [Option<Substitution>],
) {
    // Each variable comes with its choice under each of the leader's.
    let mut stack = vec![(leader, domains[leader].clone())];
    while let Some((variable, choices)) = stack.pop() {
        for neighbour in &network.neighbours[variable] {
            let follower = neighbour.variable;
            let follower_size = domains[follower].len();
            let is_affordable = choices.len() <= MAX_FOLLOWER_GROWTH * follower_size
                || network.neighbours[follower].len() <= MAX_NEIGHBOURS_OF_GROWING_FOLLOWER;
            if substitutions[follower].is_some() || follower_size == 1 || !is_affordable {
                continue;
            }
            let dictated: Option<Vec<usize>> =
                choices.iter().map(|&choice| only_partner(network, domains, neighbour, choice)).collect();
            if let Some(dictated) = dictated {
                substitutions[follower] = Some(Substitution { variable: leader, choices: dictated.clone() });
                stack.push((follower, dictated));
            }
        }
    }
}

/// The neighbour's choice, if the viewer's `choice` allows exactly one.
fn only_partner(network: &CostNetwork, domains: &Domains, neighbour: &Neighbour, choice: usize) -> Option<usize> {
    let mut partners = allowed_partners(network, domains, neighbour, choice);
    let first = partners.next()?;
    partners.next().is_none().then_some(first)
}
