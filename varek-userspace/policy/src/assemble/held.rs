//! Adding a held plan's layer to each subject's.

use std::sync::Arc;

use super::{Effective, Request, derive};
use crate::links::{Resolver, as_bytes};
use crate::load::Site;
use crate::places::absolute;
use crate::{Error, Layer, Layers, Role, Rule};

impl Effective {
    /// Ends each subject's layers with a [`Role::Plan`] layer of the rules given for its number and present layers.
    /// Like a policy's, they get their spellings through links and the lookups on the way to them.
    pub fn hold(
        &mut self,
        request: &Request,
        mut rules: impl FnMut(usize, &Layers) -> Vec<Rule>,
    ) -> Result<(), Error> {
        let (site, workspace) = (Site::of(request)?, absolute(&request.workspace)?);
        let (mut resolver, mut notices) = (Resolver::default(), Vec::new());
        let derive = |(number, (_, layers)): (_, (_, &Arc<Layers>))| {
            let (mut rules, reached) = (rules(number, layers), Some(as_bytes(&workspace)));
            notices
                .extend(derive::derive(&mut rules, &site, request.uid == 0, reached, &mut resolver).notices);
            rules
        };
        self.held = self.subjects().enumerate().map(derive).collect();
        self.notices.append(&mut notices);
        self.add_held_layers(request, &site)
    }

    /// Takes over an earlier policy's plan as it was derived then, so that no link made since can widen it.
    pub fn hold_like(&mut self, earlier: &Self, request: &Request) -> Result<(), Error> {
        self.held = earlier.held.clone();
        self.add_held_layers(request, &Site::of(request)?)
    }

    fn add_held_layers(&mut self, request: &Request, site: &Site) -> Result<(), Error> {
        let was_resolving = self.needs_egress();
        let confined = self.confined.iter_mut().map(|subject| &mut subject.layers);
        for (number, layers) in [&mut self.enforced].into_iter().chain(confined).enumerate() {
            let mut plan =
                Layer { role: Role::Plan, rules: self.held.get(number).cloned().unwrap_or_default() };
            self.resolving.extend(&mut plan);
            Arc::make_mut(layers).0.push(plan);
        }
        // Under a policy that allows every host, the plan's names are the first that matter.
        if was_resolving { Ok(()) } else { self.resolve_if_needed(request, site) }
    }
}
